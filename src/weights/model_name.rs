//! What the name of a model's file or folder says of it: its words, its version and its number of steps.

use fancy_regex::Regex;
use std::sync::LazyLock;

/// The most steps that a name can mean. A larger number is taken for the length of the model's training.
const STEPS_MAX: u32 = 32;
const NUMBER_WORDS: [&str; 8] = ["one", "two", "three", "four", "five", "six", "seven", "eight"];

/// A number of steps, in a name whose separators are underscores.
const STEP_COUNT: &str = r"(?x)
    (?: (?<!\d) (?<!\d\.) (?<digits>\d{1,2}) | (?<![a-z]) (?<word>one|two|three|four|five|six|seven|eight) )
    (?: (?:steps?+|nfe) (?!\d++(?![px]))
      # In `8_steps_1500` the word belongs to the number after it, unless that is a size such as `768p`.
      | _ (?:steps?+|nfe) (?!_?\d++(?![px])) )";
/// How the text before a number ends if the number is a version, a rank, an epoch or a type's width.
const OTHER_NUMBER: &str = r"(?:(?<![a-z0-9])(?:v|r|e|ep|bf|fp|int)|rank|dim|epoch|ckpt)$";
/// The model's own name, whose digit counts nothing.
const H3: &str = r"(?:(?<![a-z])|(?<=minimax)|(?<=fast))h3";
const VERSION: &str = r"(?<![a-z0-9])v(\d+)";
/// The words for methods that make few-step models.
const FEW_STEP_SIGNS: &str = r"(?x)
    few_?step | turbo | distil | lightx2v | fasth3 | hyperflow
    | (?<![a-z]) (p?dmd|dmad|lcm|pdd|acc|accel|lightning) (?![a-z])";
/// What may follow a name in that of a mere copy of its file: a type, and the marks that browsers and desktops add.
const COPY_ENDING: &str = r"^(?:_*(?:bf16|fp16|fp32|copy|\(\d+\)))*(?:\.safetensors|\.sft)?$";

macro_rules! regex {
    ($pattern:expr) => {{
        static REGEX: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("the pattern is valid"));
        &*REGEX
    }};
}

/// A model's name in lower case, with underscores for hyphens and spaces.
pub struct ModelName(String);

impl ModelName {
    pub fn new(name: &str) -> Self {
        Self(name.to_lowercase().replace(['-', ' '], "_"))
    }

    /// Whether the name has `word`. A number at its end must be whole, so that `turbo4` is not found in `turbo48`.
    pub fn has(&self, word: &str) -> bool {
        let is_digit = |letter: char| letter.is_ascii_digit();
        self.0.split(word).skip(1).any(|after| !(word.ends_with(is_digit) && after.starts_with(is_digit)))
    }

    /// Whether the name goes on after `word` with more than a copy of the same file would have.
    pub fn goes_on_after(&self, word: &str) -> bool {
        self.0.rsplit_once(word).is_some_and(|(_, ending)| !regex!(COPY_ENDING).is_match(ending).unwrap_or(false))
    }

    /// The number of steps that the model is meant for. If the name has several, it is the last.
    pub fn steps(&self) -> Option<u32> {
        let (name, mut steps) = (regex!(H3).replace_all(&self.0, "h_"), None);
        for found in regex!(STEP_COUNT).captures_iter(&name).flatten() {
            if let Some(word) = found.name("word") {
                let count = (1..).zip(NUMBER_WORDS).find(|(_, known)| *known == word.as_str()).map(|(count, _)| count);
                // A two-step is also a dance, and "one step" an everyday phrase. Four and eight are the usual counts.
                if matches!(count, Some(4 | 8)) || self.suggests_few_steps() {
                    steps = count;
                }
            } else if let Some(digits) = found.name("digits")
                && !regex!(OTHER_NUMBER).is_match(&name[..digits.start()]).unwrap_or(true)
                && let Ok(count @ 1..=STEPS_MAX) = digits.as_str().parse()
            {
                steps = Some(count);
            }
        }
        steps
    }

    /// The number before any point in the first version that the name gives.
    pub fn major_version(&self) -> Option<u32> {
        regex!(VERSION).captures(&self.0).ok()??[1].parse().ok()
    }

    pub fn suggests_few_steps(&self) -> bool {
        regex!(FEW_STEP_SIGNS).is_match(&self.0).unwrap_or(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_count_is_seen_however_it_is_joined_to_the_other_words() {
        for (name, steps) in [
            ("minimax_h3_ELM_longlive_plug_4step_lora_bf16", 4),
            ("H3 6 Steps", 6),
            ("h3-12-step_v2", 12),
            ("h3_8nfe", 8),
            ("h3_four_step", 4),
            ("h3_distilled_two_step", 2),
            ("myFast6Step.safetensors", 6),
            ("H3Lightning8-Steps", 8),
            ("MiniMaxH38step", 8),
            ("h3_fl2v4step", 4),
            ("smooth3step", 3),
            ("h3.4step.safetensors", 4),
            ("flash_4step_768p", 4),
            ("flash_4_steps_768p", 4),
            ("flash_4step_2000", 4),
            ("vsa_datafree_1300step_4step_int8", 4),
            ("turbo_24step", 24),
        ] {
            assert_eq!(ModelName::new(name).steps(), Some(steps), "{name}");
        }
    }

    #[test]
    fn other_numbers_are_no_step_counts() {
        for name in [
            "minimax_h3_fl2va_pruned_int8_convrot",
            "h3_step_2000",
            "minimax_h3_step_dance",
            "style_v2_step500",
            "style_v2step50",
            "style_v2_step_final",
            "style_v1.4_steps",
            "style_rank16_step_last",
            "style_e10_step20",
            "style_8_steps_1500",
            "style_3000steps",
            "style_50steps",
            "stone_steps",
            "two_step_dance",
            "dubstep_conference",
        ] {
            assert_eq!(ModelName::new(name).steps(), None, "{name}");
        }
    }
}
