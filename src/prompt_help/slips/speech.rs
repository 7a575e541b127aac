//! Speech, which H3 expects between `<d>[Language]` and `</d>`. It takes words in quotes for text on screen.

use super::text::excerpt;

const SPEECH_VERBS: &str = "say says said saying ask asks asked asking reply replies replied answers shout shouts \
    shouted shouting whisper whispers whispered whispering yell yells yelled yelling screams exclaims mutters murmurs \
    speaks sing sings singing";
/// Things that "say" something without a voice.
const WRITINGS: &str = "sign signs banner label text title caption subtitle subtitles poster billboard screen display \
    note letter card page book headline logo shirt mug graffiti tattoo sticker plaque board message neon writing";
/// How many words may stand between the verb and the quote, as in `says to her son, "`.
const VERB_DISTANCE_WORDS: usize = 4;
/// How far a quote's sentence is read on each side.
const CONTEXT_BYTES: usize = 96;

pub fn slips(prompt: &str) -> [Option<String>; 4] {
    // Each piece but the first follows a `<d>`.
    let mut pieces = prompt.split("<d>");
    let mut outside = Vec::from_iter(pieces.next());
    let (mut unclosed, mut without_language) = (None, None);
    for piece in pieces {
        let (speech, rest) = piece.split_once("</d>").unwrap_or_else(|| {
            unclosed.get_or_insert(piece);
            (piece, "")
        });
        outside.push(rest);
        if !has_language(speech) {
            without_language.get_or_insert(speech);
        }
    }
    let stray = outside.iter().any(|text| text.contains("</d>"));
    [
        unclosed
            .map(|speech| format!("the prompt's `<d>{}` is never closed; end the speech with </d>", excerpt(speech))),
        stray.then(|| "the prompt has a </d> with no <d> before it; start the speech with <d>[English]".into()),
        without_language.map(|speech| {
            format!("the prompt's `<d>{}` has no language; name it first, as in <d>[English]", excerpt(speech))
        }),
        outside.into_iter().find_map(quoted_speech).map(|speech| {
            format!(
                "the prompt has \"{}\" in quotes, which H3 takes for text on screen; write speech as \
                 <d>[English] ...</d>",
                excerpt(speech)
            )
        }),
    ]
}

/// `[unclear]` stands for words that could not be made out.
fn has_language(speech: &str) -> bool {
    let speech = speech.trim_start().trim_start_matches("<scenetrans>").trim_start();
    let tag = speech.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    tag.is_some_and(|(language, _)| language.starts_with(char::is_alphabetic) && language != "unclear")
}

fn quoted_speech(text: &str) -> Option<&str> {
    let mut opening = None;
    for (at, mark) in text.match_indices(['"', '“', '”']) {
        match opening.take() {
            Some((before, start)) if is_spoken(before, &text[start..at], &text[at + mark.len()..]) => {
                return Some(&text[start..at]);
            }
            // A mark straight after a digit stands for inches.
            None if mark != "”" && !text[..at].ends_with(|last: char| last.is_ascii_digit()) => {
                opening = Some((&text[..at], at + mark.len()));
            }
            _ => {}
        }
    }
    None
}

/// Quotes are right for text on screen, so it takes a verb of speech beside them to make a slip.
fn is_spoken(before: &str, quote: &str, after: &str) -> bool {
    const STOPS: [char; 7] = ['.', '!', '?', '\n', '"', '“', '”'];
    let before = &before[before.ceil_char_boundary(before.len().saturating_sub(CONTEXT_BYTES))..];
    let after = &after[..after.floor_char_boundary(CONTEXT_BYTES)];
    let leading = words(before.rsplit(STOPS).next().unwrap_or_default()).rev();
    let trailing = words(after.split(STOPS).next().unwrap_or_default()).take(VERB_DISTANCE_WORDS);
    is_voiced(leading) || (quote.ends_with([',', '!', '?']) && is_voiced(trailing))
}

/// `words` lead away from the quote. The nearest of them that could be the verb's subject decides.
fn is_voiced<'a>(words: impl Iterator<Item = &'a str>) -> bool {
    let is_in = |list: &str, word: &str| list.split(' ').any(|entry| entry.eq_ignore_ascii_case(word));
    let mut has_verb = false;
    for (distance, word) in words.enumerate() {
        let is_speaker = word.strip_prefix('S').is_some_and(|number| number.parse::<u8>().is_ok());
        if is_in(WRITINGS, word) || (!has_verb && distance > VERB_DISTANCE_WORDS) {
            return false;
        }
        if (is_speaker && distance == 0) || (has_verb && (is_speaker || is_in("he she they who", word))) {
            return true;
        }
        has_verb |= is_in(SPEECH_VERBS, word);
    }
    has_verb
}

/// A hyphen joins, so that an off-screen voice is not taken for a screen.
fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric() && character != '-').filter(|word| !word.is_empty())
}

#[cfg(test)]
mod tests {
    use super::super::tests::*;

    #[test]
    fn speech_is_closed_and_has_a_language() {
        assert_slips("She (S1) says <d>[English] He said \"run\".</d> <d> [Chinese] 快跑。</d>", &[], &[]);
        assert_slips("<d>[English] Run. <d>[English] Now.</d> <d>[English] Go.", &[], &["Run.` is never closed"]);
        assert_slips("Run.</d> <d>[English] Now.</d></d>", &[], &["</d> with no <d>"]);
        assert_slips("<d>Run.</d> <d>Now.</d>", &[], &["`<d>Run.` has no language"]);
        assert_slips("<d>[unclear] now.</d>", &[], &["no language"]);
    }

    #[test]
    fn quotes_are_a_slip_only_beside_a_voice() {
        for prompt in [
            "A man says \"Run!\"",
            "Under a sign, she whispers to her son: “Run!”",
            "\"Run!\" the keeper shouts.",
            "A 6\" robot (S1): \"Run!\"",
            "A door marked \"Exit\" opens. He says in an off-screen voiceover: \"Run!\"",
        ] {
            assert_slips(prompt, &[], &["\"Run!\" in quotes"]);
        }
        for prompt in [
            "She holds a sign that says \"Run!\"",
            "She sings under a banner reading \"Open\".",
            "He shouts. \"Exit\" glows above him as he sings.",
            "\"Run!\" says the poster.",
        ] {
            assert_slips(prompt, &[], &[]);
        }
    }
}
