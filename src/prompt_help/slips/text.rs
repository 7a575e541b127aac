//! Small searches in a prompt's text.

use crate::prompt_help::labels::is_unprintable;

const EXCERPT_CHARACTERS_MAX: usize = 32;

/// The text before and after each `word` that is not the end of a longer one.
pub fn words_in<'a>(text: &'a str, word: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    let sides = text.match_indices(word).map(|(at, word)| (&text[..at], &text[at + word.len()..]));
    sides.filter(|(before, _)| !before.ends_with(|last: char| last.is_ascii_alphanumeric() || last == '_'))
}

/// The number that `text` starts with, and what follows it.
pub fn split_number(text: &str) -> Option<(u32, &str)> {
    let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    Some((digits.parse().ok()?, rest))
}

/// Whether what comes after `before` is the first thing on its line.
pub fn is_line_start(before: &str) -> bool {
    before.trim_end_matches([' ', '\t']).chars().next_back().is_none_or(|last| last == '\n')
}

/// The start of the user's text, made safe to print.
pub fn excerpt(text: &str) -> String {
    let mut characters = text.trim().chars().map(|character| if is_unprintable(character) { ' ' } else { character });
    let start = String::from_iter(characters.by_ref().take(EXCERPT_CHARACTERS_MAX));
    if characters.next().is_some() { format!("{}...", start.trim_end()) } else { start }
}
