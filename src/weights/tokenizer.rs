//! Turns a prompt into token ids, with no chat template and no start or end token.

use super::components::OFFICIAL_ID;
use super::sources::store::Store;
use super::sources::store_pool::StorePool;
use crate::error::{Error, ErrorKind, Result};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
};

pub const TOKENIZER_FILE: &str = "tokenizer.json";
pub const SETTINGS_FILE: &str = "tokenizer_config.json";
/// H3's own tokens, of which `<d>` marks dialogue. No published `tokenizer.json` lists them, so they take the next free
/// ids, in this order.
const H3_TOKENS: [&str; 7] =
    ["<d>", "</d>", "<|cutoff|>", "<|lyrics_start|>", "<|lyrics_end|>", "<|caption_start|>", "<|caption_end|>"];

/// A tokenizer whose model is fixed as BPE. That spares the library a slow, generic copy of the whole vocabulary.
type BpeTokenizer = TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

#[derive(Default, Deserialize)]
struct TokenizerConfig {
    #[serde(default)]
    added_tokens_decoder: BTreeMap<u32, AddedToken>,
    additional_special_tokens: Option<Vec<String>>,
    /// The special tokens as transformers 5 saves them. Earlier versions save an empty map here.
    #[serde(default)]
    extra_special_tokens: serde_json::Value,
}

pub struct Tokenizer {
    inner: BpeTokenizer,
    store: Rc<Store>,
    file: String,
    vocab_size: u32,
}

impl Tokenizer {
    /// Opens what `--tokenizer` names: the file, its folder, or a whole checkpoint.
    pub fn given(stores: &StorePool, path: &Path, vocab_size: u32) -> Result<Self> {
        if path.is_file() {
            let (store, file) = Store::beside(path)?;
            return Self::read(store, file, SETTINGS_FILE, vocab_size);
        }
        let missing = || {
            Error::bad_input(format!("it has no {TOKENIZER_FILE}"))
                .at(format!("--tokenizer {}", path.display()))
                .remedy("give H3's tokenizer folder")
        };
        Self::within(&stores.open("--tokenizer", path)?, vocab_size)?.ok_or_else(missing)
    }

    pub fn within(store: &Rc<Store>, vocab_size: u32) -> Result<Option<Self>> {
        let mut folders = ["tokenizer/", "", "FL2VA/tokenizer/", "Ref2VA/tokenizer/", "processor/"];
        // Try the folders that are already in the Hub's cache first, since they need no network.
        folders.sort_by_key(|folder| store.is_hub() && !store.path(&format!("{folder}{TOKENIZER_FILE}")).exists());
        for folder in folders {
            let file = format!("{folder}{TOKENIZER_FILE}");
            if store.has(&file)? {
                return Self::read(store.clone(), file, &format!("{folder}{SETTINGS_FILE}"), vocab_size).map(Some);
            }
        }
        Ok(None)
    }

    /// The official release's tokenizer. It is fetched once, and comes from the Hub's cache after that.
    pub fn official(vocab_size: u32) -> Result<Self> {
        Self::given(&StorePool::default(), Path::new(OFFICIAL_ID), vocab_size).map_err(|error| match error.kind() {
            ErrorKind::Interrupted => error,
            _ => Error::bad_input("these weights have no tokenizer, and fetching one failed")
                .caused_by(error)
                .remedy("or else give --tokenizer"),
        })
    }

    fn read(store: Rc<Store>, file: String, settings_file: &str, vocab_size: u32) -> Result<Self> {
        let damaged = |error| store.damaged(&file, error);
        let mut tokenizer: BpeTokenizer = store.json(&file)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(damaged)?;

        let settings: TokenizerConfig =
            if store.has(settings_file)? { store.json(settings_file)? } else { TokenizerConfig::default() };
        let extra = settings.extra_special_tokens.as_array().into_iter().flatten().filter_map(|token| token.as_str());
        let special =
            settings.additional_special_tokens.iter().flatten().map(String::as_str).chain(extra).chain(H3_TOKENS);
        let listed =
            settings.added_tokens_decoder.into_values().chain(special.map(|token| AddedToken::from(token, true)));
        let missing: Vec<_> = listed.filter(|token| tokenizer.token_to_id(&token.content).is_none()).collect();
        tokenizer.add_tokens(missing).map_err(damaged)?;

        Ok(Self { inner: tokenizer, store, file, vocab_size })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, false);
        let encoding =
            encoding.map_err(|error| Error::bad_input(format!("the prompt cannot be tokenized: {error}")))?;
        match encoding.get_ids().iter().find(|&&id| id >= self.vocab_size) {
            Some(id) => Err(self
                .store
                .damaged(&self.file, format!("it gives token {id}, and the text encoder has {}", self.vocab_size))),
            None => Ok(encoding.get_ids().into()),
        }
    }

    /// A special token's id.
    pub fn marker(&self, token: &str) -> Result<u32> {
        match self.encode(token)?[..] {
            [id] => Ok(id),
            _ => Err(self.store.damaged(&self.file, format!("it has no token {token}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weights::tiny;

    fn tiny_folder() -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        tiny::write(folder.path(), &tiny::model()).unwrap();
        folder
    }

    fn tokenize(path: &Path, text: &str, vocab_size: u32) -> Result<Vec<u32>> {
        Tokenizer::given(&StorePool::default(), path, vocab_size)?.encode(text)
    }

    #[test]
    fn tokens_that_only_the_settings_list_stay_whole_and_take_ids_in_order_even_without_the_settings() {
        let (folder, text) = (tiny_folder(), "<d>a</d><|cutoff|><|caption_end|><|endoftext|>");
        assert_eq!(tokenize(folder.path(), text, 300).unwrap(), [257, 64, 258, 259, 263, 256]);
        std::fs::remove_file(folder.path().join("tokenizer").join(SETTINGS_FILE)).unwrap();
        let file = folder.path().join("tokenizer").join(TOKENIZER_FILE);
        assert_eq!(tokenize(&file, text, 300).unwrap(), [257, 64, 258, 259, 263, 256]);
    }

    #[test]
    fn a_token_past_the_embedding_table_is_refused() {
        let error = tokenize(tiny_folder().path(), "<d>", 257).unwrap_err().to_string();
        assert!(error.contains("tokenizer.json") && error.contains("token 257"), "{error}");
    }
}
