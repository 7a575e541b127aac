//! Where a prompt's fields lie, and whether they are the ones that its request needs.

use super::super::labels::*;
use super::text::{is_line_start, words_in};
use h3run_plan::Request;

pub struct Fields<'a> {
    prompt: &'a str,
    /// Where each name starts, in rising order.
    found: Vec<(usize, &'static str)>,
}

impl<'a> Fields<'a> {
    pub fn of(prompt: &'a str) -> Self {
        let uses = |name| words_in(prompt, name).filter(|(_, rest)| rest.starts_with(':'));
        let mut found = Vec::new();
        for &name in REFERENCE_FIELDS.iter().chain(&[DESCRIPTION]).filter(|name| **name != SUMMARY) {
            found.extend(uses(name).map(|(before, _)| (before.len(), name)));
        }
        // This one is also an everyday word, so it counts only beside other fields and where it looks like one.
        if !found.is_empty() {
            let summaries =
                uses(SUMMARY).filter(|(before, rest)| is_line_start(before) || rest[1..].trim_start().starts_with('['));
            found.extend(summaries.map(|(before, _)| (before.len(), SUMMARY)));
        }
        // A stable sort merges these few sorted runs in linear time.
        found.sort();
        Self { prompt, found }
    }

    pub fn are_used(&self) -> bool {
        !self.found.is_empty()
    }

    /// What stands between its colon and the next field.
    pub fn text(&self, name: &str) -> Option<&'a str> {
        let index = self.found.iter().position(|field| field.1 == name)?;
        let end = self.found.get(index + 1).map_or(self.prompt.len(), |next| next.0);
        self.prompt.get(self.found[index].0 + name.len() + 1..end)
    }

    /// The part that holds the shots. Other fields only refer to them.
    pub fn description(&self) -> &'a str {
        let before_any_field = || &self.prompt[..self.found.first().map_or(self.prompt.len(), |first| first.0)];
        self.text(DESCRIPTION).or_else(|| self.text(DETAILED_DESCRIPTION)).unwrap_or_else(before_any_field)
    }

    /// One at most, since the remedy is the same for all.
    pub fn slip(&self, request: &Request) -> Option<String> {
        let (expected, other) =
            if has_references(request) { (REFERENCE_FIELDS, "without") } else { (BASE_FIELDS, "with") };
        let names = Vec::from_iter(self.found.iter().map(|field| field.1));
        if names.is_empty() || names == expected {
            return None;
        }
        let count = |name: &str| names.iter().filter(|used| **used == name).count();
        let missing = Vec::from_iter(expected.iter().copied().filter(|name| count(name) == 0));
        let slip = if let Some(name) = names.iter().find(|name| !expected.contains(name)) {
            format!("the prompt's field {name} is for a request {other} references")
        } else if !missing.is_empty() {
            let missing = missing.join(", ");
            return Some(format!("the prompt uses fields but lacks {missing}; `h3run prompt` shows what goes where"));
        } else if let Some(name) = expected.iter().find(|name| count(name) > 1) {
            format!("the prompt has the field {name} more than once")
        } else {
            "the prompt's fields are out of order".into()
        };
        Some(format!("{slip}; write {}, in that order", expected.join(", ")))
    }
}

#[cfg(test)]
mod tests {
    use super::super::super::labels::tests::*;
    use super::super::tests::*;

    #[test]
    fn fields_must_be_those_of_the_mode_once_each_and_in_order() {
        assert_slips("A fox. overall_soundscape: Wind.", &[], &["lacks integrated_multimodal_description, non_die"]);
        assert_slips(&in_base_fields("<Picture 1>"), &[PICTURE], &["description is for a request without references"]);
        assert_slips(
            &in_reference_fields("A fox.", "It runs."),
            &[],
            &["definitions is for a request with references"],
        );
        assert_slips(&in_base_fields("overall_soundscape: Rain."), &[], &["overall_soundscape more than once"]);
        let backwards = "non_diegetic_music: N/A overall_soundscape: Wind. integrated_multimodal_description: A fox.";
        assert_slips(backwards, &[], &["out of order"]);
    }

    #[test]
    fn fields_need_no_lines_of_their_own_and_a_summary_may_be_prose() {
        assert_slips(&in_reference_fields("<Picture 1>", "A fox.").replace('\n', " "), &[PICTURE], &[]);
        assert_slips(&in_base_fields("A clerk types a summary: two lines."), &[], &[]);
    }
}
