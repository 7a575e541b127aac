//! From a prompt to token ids, with no chat template and no start or end token.

use super::Store;
use crate::error::{Error, Result};
use serde::Deserialize;
use std::collections::BTreeMap;
use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
};

pub const TOKENIZER_FILE: &str = "tokenizer/tokenizer.json";
pub const SETTINGS_FILE: &str = "tokenizer/tokenizer_config.json";

/// Naming the model spares the library a generic copy of the whole vocabulary, which is slow to make.
type Inner = TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

#[derive(Deserialize)]
struct Settings {
    #[serde(default)]
    added_tokens_decoder: BTreeMap<u32, AddedToken>,
    additional_special_tokens: Option<Vec<String>>,
    /// The same list, as transformers 5 saves it. Earlier versions save an empty map here.
    #[serde(default)]
    extra_special_tokens: serde_json::Value,
}

pub struct Tokenizer<'a> {
    inner: Inner,
    store: &'a Store,
    vocab_size: u32,
}

impl<'a> Tokenizer<'a> {
    pub fn read(store: &'a Store, vocab_size: u32) -> Result<Self> {
        let damaged = |error| store.damaged(TOKENIZER_FILE, error);
        let mut tokenizer: Inner = store.json(TOKENIZER_FILE)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(damaged)?;

        // `<d>`, which marks dialogue, and six more are only in this list. They take the next free ids, in its order.
        let settings: Settings = store.json(SETTINGS_FILE)?;
        let extra = settings.extra_special_tokens.as_array().into_iter().flatten().filter_map(|token| token.as_str());
        let special = settings.additional_special_tokens.iter().flatten().map(String::as_str).chain(extra);
        let listed =
            settings.added_tokens_decoder.into_values().chain(special.map(|token| AddedToken::from(token, true)));
        let missing: Vec<_> = listed.filter(|token| tokenizer.token_to_id(&token.content).is_none()).collect();
        tokenizer.add_tokens(missing).map_err(damaged)?;

        Ok(Self { inner: tokenizer, store, vocab_size })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(text, false);
        let encoding = encoding.map_err(|error| Error::BadInput(format!("the prompt cannot be tokenized: {error}")))?;
        match encoding.get_ids().iter().find(|&&id| id >= self.vocab_size) {
            Some(id) => Err(self
                .store
                .damaged(TOKENIZER_FILE, format!("it gives token {id}, and the text encoder has {}", self.vocab_size))),
            None => Ok(encoding.get_ids().into()),
        }
    }

    /// A special token's id.
    pub fn marker(&self, token: &str) -> Result<u32> {
        match self.encode(token)?[..] {
            [id] => Ok(id),
            _ => Err(self.store.damaged(TOKENIZER_FILE, format!("it has no token {token}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::tiny_store;

    fn tokenize(store: &Store, text: &str, vocab_size: u32) -> Result<Vec<u32>> {
        Tokenizer::read(store, vocab_size)?.encode(text)
    }

    #[test]
    fn tokens_that_only_the_settings_list_stay_whole_and_take_ids_in_order() {
        let ids = tokenize(&tiny_store().0, "<d>a</d><|cutoff|><|caption_end|><|endoftext|>", 300).unwrap();
        assert_eq!(ids, [257, 64, 258, 259, 263, 256]);
    }

    #[test]
    fn a_token_past_the_embedding_table_is_refused() {
        let error = tokenize(&tiny_store().0, "<d>", 257).unwrap_err().to_string();
        assert!(error.contains("tokenizer.json") && error.contains("token 257"), "{error}");
    }
}
