//! The numbers of a prompt's shots, and the times of its cuts.

use super::super::labels::seconds;
use super::text::{is_line_start, split_number};
use h3run_plan::FRAMES_PER_SECOND;

struct Shot {
    number: u32,
    cut_milliseconds: Option<u64>,
}

pub fn slips(description: &str, frames: u32) -> [Option<String>; 4] {
    let shots = shots_in(description);
    let out_of_sequence = shots.iter().zip(1..).find(|(shot, due)| shot.number != *due).map(|(shot, due)| {
        format!("the prompt has [Shot {}] where [Shot {due}] is due; number the shots in order from 1", shot.number)
    });
    let later = || shots.iter().filter(|shot| shot.number > 1);
    let untimed = later().find(|shot| shot.cut_milliseconds.is_none()).map(|Shot { number, .. }| {
        format!("the prompt's [Shot {number}] has no time for its cut; write it as `[Shot {number}] At 00:03.500,`")
    });

    let cuts = || later().filter_map(|shot| Some((shot.number, shot.cut_milliseconds?)));
    let starts = [0].into_iter().chain(cuts().map(|(_, cut)| cut));
    let falling = cuts().zip(starts).find(|((_, cut), start)| cut <= start).map(|((number, cut), start)| {
        let (cut, start) = (time(cut), time(start));
        format!("the prompt cuts to [Shot {number}] at {cut}, which is not after {start}; make the times rise")
    });
    let is_past_end = |cut: u64| cut * u64::from(FRAMES_PER_SECOND) >= u64::from(frames) * 1000;
    let late = cuts().find(|(_, cut)| is_past_end(*cut)).map(|(number, cut)| {
        format!(
            "the prompt cuts to [Shot {number}] at {}, past the end at {} seconds; cut earlier, or raise --seconds",
            time(cut),
            seconds(frames)
        )
    });
    [out_of_sequence, untimed, falling, late]
}

pub fn last(description: &str) -> u32 {
    shots_in(description).last().map_or(1, |shot| shot.number)
}

/// Leaves out a marker that only refers to a shot, as in "the man from [Shot 1]".
fn shots_in(description: &str) -> Vec<Shot> {
    let mut shots: Vec<Shot> = Vec::new();
    for (at, marker) in description.match_indices("[Shot ") {
        let Some((number, rest)) = split_number(&description[at + marker.len()..]) else { continue };
        let Some(after) = rest.strip_prefix(']') else { continue };
        let (before, cut_milliseconds) = (&description[..at], cut_of(after));
        let is_mid_sentence = !is_line_start(before)
            && before.trim_end().ends_with(|last: char| last.is_alphanumeric() || matches!(last, ',' | '('));
        // Terse prompts start the next shot without ending the sentence before it.
        let last = shots.last().map_or(0, |shot| shot.number);
        let skips_ahead = last > 0 && number > last && !after.contains(&format!("[Shot {number}]"));
        let is_next = number.checked_sub(1) == Some(last) || skips_ahead;
        if cut_milliseconds.is_some() || !is_mid_sentence || (is_next && after.starts_with(char::is_whitespace)) {
            shots.push(Shot { number, cut_milliseconds });
        }
    }
    shots
}

/// Reads `At MM:SS.mmm`, with any number of decimals.
fn cut_of(text: &str) -> Option<u64> {
    let text = text.trim_start();
    let (minutes, rest) = split_number(text.strip_prefix("At ").or(text.strip_prefix("at "))?)?;
    let (seconds, rest) = split_number(rest.strip_prefix(':')?)?;
    let decimals = rest.strip_prefix('.').unwrap_or_default().bytes().take_while(u8::is_ascii_digit);
    let milliseconds: u64 = decimals.zip([100, 10, 1]).map(|(digit, worth)| u64::from(digit - b'0') * worth).sum();
    Some((u64::from(minutes) * 60 + u64::from(seconds)) * 1000 + milliseconds)
}

fn time(milliseconds: u64) -> String {
    format!("{:02}:{:02}.{:03}", milliseconds / 60_000, milliseconds / 1000 % 60, milliseconds % 1000)
}

#[cfg(test)]
mod tests {
    use super::super::super::labels::tests::*;
    use super::super::tests::*;

    #[test]
    fn shots_are_numbered_in_order_and_their_cuts_rise_within_the_video() {
        for (later, expected) in [
            ("[Shot 2] At 00:01.500, a hen. [Shot 3] At 00:05.166, an egg.", &[][..]),
            ("[Shot 3] At 00:01.000, a hen. [Shot 4] At 00:02.000,", &["[Shot 3] where [Shot 2] is due"]),
            ("[Shot 1] A hen.", &["[Shot 1] where [Shot 2] is due"]),
            ("[Shot 2] At dawn, a hen.", &["[Shot 2] has no time"]),
            ("[Shot 2] At 00:00.000, a hen.", &["not after 00:00.000"]),
            ("[Shot 2] At 0:03.5, a hen. [Shot 3] At 00:03,", &["at 00:03.000, which is not after 00:03.500"]),
            ("[Shot 2] At 00:05.167, a hen. [Shot 3] At 01:00.000,", &["00:05.167, past the end at 5.17 seconds"]),
            ("[Shot 2] At 4294967295:4294967295.9999,", &["past the end"]),
        ] {
            let description = format!("[Shot 1] A fox. {later}");
            assert_slips(&description, &[], expected);
            assert_slips(&in_reference_fields("<Picture 1>", &description), &[PICTURE], expected);
        }
    }

    #[test]
    fn a_shot_that_is_referred_to_does_not_start_again() {
        assert_slips("[Shot 1] A fox. [Shot 2] At 00:02.000, the fox of [Shot 1] sleeps.", &[], &[]);
        assert_slips("<Picture 1> (from [Shot 1]) opens it. [Shot 1] A fox.", &[FIRST], &[]);
        assert_slips("watercolour [Shot 1] fox [Shot 2] hen", &[], &["[Shot 2] has no time"]);
        let skipping = "[Shot 1] fox [Shot 3] hen [Shot 4] At 00:02.000, egg";
        assert_slips(skipping, &[], &["[Shot 3] where [Shot 2] is due", "[Shot 3] has no time"]);
    }
}
