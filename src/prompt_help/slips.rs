//! Likely mistakes in a prompt. They are only ever warnings, since H3 also takes free prose.
//!
//! Each check reports the first of its kind, and reads only a bounded or unshared stretch of text around each thing
//! that it finds. So a prompt of any length gets a few short lines, in linear time.

mod fields;
mod mentions;
mod shots;
mod speech;
mod text;

use super::labels::{PLACEHOLDER_END, PLACEHOLDER_START};
use fields::Fields;
use h3run_plan::Request;
use text::{excerpt, words_in};

const SLIPS_MAX: usize = 10;

/// The warnings about a prompt. Each names a slip and its remedy.
pub fn slips(prompt: &str, request: &Request) -> Vec<String> {
    let (prompt, unfilled) = without_placeholders(prompt);
    let fields = Fields::of(&prompt);
    let checks = [unfilled, fields.slip(request), embedding(&prompt)]
        .into_iter()
        .chain(mentions::slips(&prompt, &fields, request))
        .chain(speech::slips(&prompt))
        .chain(shots::slips(fields.description(), request.frames));
    checks.flatten().take(SLIPS_MAX).collect()
}

/// Whether it uses any field of either format.
pub fn is_structured(prompt: &str) -> bool {
    Fields::of(prompt).are_used()
}

/// The number of the shot that the video ends in.
pub fn last_shot(prompt: &str) -> u32 {
    shots::last(Fields::of(&without_placeholders(prompt).0).description())
}

/// Placeholders hold examples and file names, which the other checks must not take for the user's words.
fn without_placeholders(prompt: &str) -> (String, Option<String>) {
    let (mut kept, mut rest, mut first, mut count) = (String::new(), prompt, None, 0);
    while let Some((before, after)) = rest.split_once(PLACEHOLDER_START)
        && let Some((hint, after)) = after.split_once(PLACEHOLDER_END)
    {
        kept.extend([before, "..."]);
        (rest, first, count) = (after, first.or(Some(hint)), count + 1);
    }
    let slip = first.map(|hint| {
        let first = format!("{PLACEHOLDER_START}{}{PLACEHOLDER_END}", excerpt(hint));
        match count {
            1 => format!("the prompt still has the placeholder {first}; replace it with your own words, or delete it"),
            _ => format!(
                "the prompt still has {count} placeholders, from {first} on; replace them with your own words, or \
                 delete them"
            ),
        }
    });
    (kept + rest, slip)
}

fn embedding(prompt: &str) -> Option<String> {
    let (_, rest) = words_in(prompt, "embedding:").find(|(_, rest)| rest.starts_with(char::is_alphanumeric))?;
    let name = rest.split(|character: char| character.is_whitespace() || ",:)".contains(character)).next()?;
    Some(format!(
        "the prompt's embedding:{} is ComfyUI's syntax, and is read here as plain words; describe the effect instead",
        excerpt(name)
    ))
}

#[cfg(test)]
mod tests {
    use super::super::labels::tests::*;
    use super::*;
    use crate::prompt_help::labels::is_unprintable;
    use h3run_plan::Condition;

    /// There must be one warning for each of `expected`, which holds a part of it.
    #[track_caller]
    pub fn assert_slips(prompt: &str, items: &[Condition], expected: &[&str]) {
        let slips = slips(prompt, &request_with(items));
        let is_as_expected = slips.iter().zip(expected).all(|(slip, part)| slip.contains(part));
        assert!(slips.len() == expected.len() && is_as_expected, "{prompt:?} gave {slips:#?}");
    }

    pub fn in_base_fields(description: &str) -> String {
        format!(
            "integrated_multimodal_description: {description}\n\noverall_soundscape: Wind.\n\nnon_diegetic_music: N/A"
        )
    }

    pub fn in_reference_fields(definitions: &str, description: &str) -> String {
        format!(
            "subject_definitions:\n{definitions}\n\nsummary:\n[reference generation] A hunt.\n\nretention_analysis:\n\
             All stays in [Shot 1], [Shot 2].\n\ndetailed_description:\n{description}\n\noverall_soundscape:\nWind.\n\n\
             non_diegetic_music:\nN/A"
        )
    }

    #[test]
    fn free_prose_has_no_slips() {
        for prompt in [
            "",
            "fox",
            "summary: a fox, shot 2 times at 10:30 [slow motion], 3 < 4 > 2",
            "Picture 3 foxes under a sign that says \"Keep out\".",
            "A lecture on word embedding: a man draws {x} on a board.",
            r#"{"scene": {"subject": "a fox that sings", "light": "dusk"}}"#,
            "一只狐狸在雪地里奔跑。",
        ] {
            MODES.iter().for_each(|items| assert_slips(prompt, items, &[]));
        }
    }

    #[test]
    fn placeholders_and_embeddings_are_named() {
        assert_slips("A {{<d> animal}} runs.", &[], &["the placeholder {{<d> animal}};"]);
        assert_slips("{{a}} {{b}} {{c", &[], &["2 placeholders, from {{a}} on"]);
        assert_slips("A fox, (embedding:grain.pt:1.2), embedding:other", &[], &["embedding:grain.pt is"]);
    }

    #[test]
    fn any_text_gives_a_few_short_printable_lines() {
        for (index, jumble) in jumbles(3000).enumerate() {
            let slips = slips(&jumble, &request_with(MODES[index % MODES.len()]));
            assert!(slips.len() <= SLIPS_MAX);
            for (index, slip) in slips.iter().enumerate() {
                assert!(slip.chars().count() < 280 && !slip.contains(is_unprintable), "{slip:?}");
                assert!(slip.contains("; ") && !slips[..index].contains(slip), "{slip:?}");
            }
        }
    }

    /// A check that went over the text again for each piece would take many minutes.
    #[test]
    fn a_long_run_of_one_piece_is_read_once() {
        for piece in ["<", "<d>[", "{{", "\"", "“", "[Shot 1] ", "<Subject 1> ", "summary: ", "embedding:"] {
            let prompt = piece.repeat((1 << 17) / piece.len());
            assert!(slips(&prompt, &request_with(&[PICTURE])).len() <= 3);
        }
    }
}
