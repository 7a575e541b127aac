//! The labels that a prompt uses, against the request's inputs and the prompt's own definitions.

use super::super::labels::*;
use super::fields::Fields;
use super::text::{excerpt, is_line_start, split_number, words_in};
use h3run_plan::{Request, Role};
use std::collections::HashSet;

const LISTED_LABELS_MAX: usize = 3;

struct Mention<'a> {
    label: Label,
    before: &'a str,
    written: &'a str,
    after: &'a str,
}

pub fn slips(prompt: &str, fields: &Fields, request: &Request) -> [Option<String>; 4] {
    let (tracks, mentions) = (tracks(request), Vec::from_iter(mentions_in(prompt)));
    [
        without_input(&mentions, &tracks, request),
        misspelt(&mentions),
        undefined(&mentions, prompt, fields),
        never_named(&mentions, &tracks, prompt, fields),
    ]
}

/// It also finds near misses, such as `<image1>`.
fn mentions_in(text: &str) -> impl Iterator<Item = Mention<'_>> {
    text.match_indices('<').filter_map(|(at, _)| {
        let (before, inside) = (&text[..at], &text[at + 1..]);
        let (word, rest) = inside.split_at(inside.bytes().take_while(u8::is_ascii_alphabetic).count());
        let mut kinds = [Kind::Picture, Kind::Video, Kind::Audio, Kind::Subject].into_iter();
        let kind = kinds.find(|kind| word.eq_ignore_ascii_case(kind.word()));
        let kind = kind.or(word.eq_ignore_ascii_case("image").then_some(Kind::Picture))?;
        let (number, rest) = split_number(rest.trim_start_matches([' ', '_']))?;
        let after = rest.strip_prefix('>')?;
        Some(Mention { label: Label { kind, number }, before, written: &text[at..text.len() - after.len()], after })
    })
}

fn without_input(mentions: &[Mention], tracks: &[Track], request: &Request) -> Option<String> {
    let is_unknown = |label: &Label| label.kind != Kind::Subject && tracks.iter().all(|track| track.label != *label);
    let unknown = list(mentions.iter().map(|mention| mention.label).filter(is_unknown))?;
    let ranges = Vec::from_iter([Kind::Picture, Kind::Video, Kind::Audio].into_iter().filter_map(|kind| {
        let (first, last) = (Label { kind, number: 1 }, tracks.iter().rfind(|track| track.label.kind == kind)?.label);
        Some(if last == first { first.to_string() } else { format!("{first} to {last}") })
    }));
    let remedy = if ranges.is_empty() { "remove the label".into() } else { format!("use {}", ranges.join(", ")) };
    let has_guide = request.conditions.items.iter().any(|item| matches!(item.role, Role::Guide { .. }));
    let note = if has_guide { " (a guide has no label)" } else { "" };
    Some(format!("the prompt names {unknown}, but there is no such input{note}; add the input, or {remedy}"))
}

fn misspelt(mentions: &[Mention]) -> Option<String> {
    let Mention { label, written, .. } =
        mentions.iter().find(|mention| mention.written != mention.label.to_string())?;
    Some(format!("the prompt's {} is not spelt as H3's labels are; write {label}", excerpt(written)))
}

fn undefined(mentions: &[Mention], prompt: &str, fields: &Fields) -> Option<String> {
    // Free prose may define a subject too. Within the field, any sentence that starts with one defines it.
    let field = fields.text(DEFINITIONS);
    let is_definition = |Mention { before, after, .. }: &Mention| {
        let starts_sentence = is_line_start(before) || before.trim_end().ends_with(['.', ';', '-', '*']);
        (field.is_some() && starts_sentence) || [" is ", " are ", ":", " ="].iter().any(|verb| after.starts_with(verb))
    };
    let defined: HashSet<_> = mentions_in(field.unwrap_or(prompt)).filter(is_definition).map(|it| it.label).collect();
    let labels = mentions.iter().map(|mention| mention.label);
    let undefined = list(labels.filter(|label| label.kind == Kind::Subject && !defined.contains(label)))?;
    let place = if field.is_some() { format!(" to {DEFINITIONS}") } else { String::new() };
    Some(format!("the prompt never defines {undefined}; add a line{place} such as `<Subject N> is the dog in ...`"))
}

fn never_named(mentions: &[Mention], tracks: &[Track], prompt: &str, fields: &Fields) -> Option<String> {
    let mut named: HashSet<_> = mentions.iter().map(|mention| mention.label).collect();
    let names_others = tracks.iter().any(|track| track.role == Role::Reference && named.contains(&track.label));
    if !names_others && !fields.are_used() {
        return None;
    }
    // The fixed line for two keyframes names them without brackets.
    let bare = words_in(prompt, "Picture ").filter_map(|(_, rest)| split_number(rest));
    named.extend(bare.map(|(number, _)| Label { kind: Kind::Picture, number }));
    // A clip brings its sound along whether or not the user has a use for it.
    let unnamed = || tracks.iter().filter(|track| !track.is_soundtrack && !named.contains(&track.label));
    let remedy = match unnamed().next()?.role {
        Role::Reference => "say what each reference is for, or leave it out",
        _ => "open with the keyframe line that `h3run prompt` prints",
    };
    Some(format!("the prompt never names {}; {remedy}", list(unnamed().map(|track| track.label))?))
}

/// The first few, each once.
fn list(labels: impl Iterator<Item = Label>) -> Option<String> {
    let mut seen = HashSet::new();
    let labels = Vec::from_iter(labels.filter(|label| seen.insert(*label)));
    let listed = Vec::from_iter(labels.iter().take(LISTED_LABELS_MAX).map(Label::to_string)).join(", ");
    match labels.len() {
        0 => None,
        1..=LISTED_LABELS_MAX => Some(listed),
        count => Some(format!("{listed} and {} more", count - LISTED_LABELS_MAX)),
    }
}

#[cfg(test)]
mod tests {
    use super::super::super::labels::tests::*;
    use super::super::tests::*;

    #[test]
    fn a_label_needs_its_input() {
        assert_slips("<Picture 2> and <Picture 2>", &[FIRST], &["names <Picture 2>, but there is no such input"]);
        assert_slips("<Video 1>", &[GUIDE], &["(a guide has no label); add the input, or remove the label"]);
        assert_slips("<Audio 0>", &[CLIP, SOUND], &["use <Video 1>, <Audio 1> to <Audio 2>"]);
        assert_slips(&String::from_iter((1..10).map(|n| format!("<Video {n}>"))), &[], &["<Video 3> and 6 more"]);
        assert_slips(
            "The fox of <image1>.",
            &[PICTURE],
            &["<image1> is not spelt as H3's labels are; write <Picture 1>"],
        );
    }

    #[test]
    fn a_subject_needs_a_definition() {
        assert_slips("<Subject 1> runs.", &[PICTURE], &["never defines <Subject 1>;"]);
        assert_slips("<Subject 1> is the fox in <Picture 1>. <Subject 1> runs.", &[PICTURE], &[]);
        let prompt = in_reference_fields("<Subject 1>, a fox in <Picture 1> near <Subject 2>.", "<Subject 3> is up.");
        assert_slips(&prompt, &[PICTURE], &["never defines <Subject 2>, <Subject 3>;"]);
    }

    #[test]
    fn an_input_is_missed_only_where_labels_or_fields_are_in_use() {
        assert_slips("The fox of <Picture 1>.", &[PICTURE, PICTURE, SOUND], &["never names <Picture 2>, <Audio 1>;"]);
        assert_slips(&in_reference_fields("A fox.", "It runs."), &[CLIP], &["never names <Video 1>;"]);
        assert_slips(&in_base_fields("A fox."), &[FIRST], &["open with the keyframe line"]);
        assert_slips("Move as <Video 1> does.", &[CLIP], &[]);
        assert_slips("End on <Picture 2>.", &[FIRST, LAST], &[]);
    }
}
