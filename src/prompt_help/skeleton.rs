//! The prompt that H3 expects for a request, with placeholders for what only the user can write.

use super::labels::*;
use super::slips::{is_structured, last_shot};
use h3run_plan::{OVERLAP_FRAMES, Request, Role};

// The model was trained on these words, and on the uneven use of brackets in the lines that they are a part of.
const FIRST_FRAME_LINE: &str =
    "For the target video, at 0.00 seconds into the target video, <Picture 1> (from [Shot 1]) is fully referenced.";
const ALIGNMENT_START: &str = "How the reference pictures align with the target video";
const ALIGNMENT_END: &str = "-second mark of the target video.";

const FIRST_SHOT: &str = "[Shot 1]";

/// `names` are the file names of the request's conditions. `continues` says that the video opens with the end of an
/// earlier shot. `text` is the user's own prompt. The result has no final newline.
pub fn skeleton(request: &Request, names: &[String], continues: bool, text: Option<&str>) -> String {
    let (tracks, text) = (tracks(request), text.unwrap_or_default().trim());
    let rest = without_keyframe_line(text);
    let line = keyframe_line(&tracks, request.frames, last_shot(rest));
    // The user's own keyframe line may have been written for another length, so ours replaces it.
    let text = if line.is_some() { rest } else { text };

    let mut paragraphs = Vec::from_iter(line);
    if is_structured(text) {
        paragraphs.push(text.into());
        return paragraphs.join("\n\n");
    }
    let shots = shots(request, &tracks, names, continues, text);
    let separator = if has_references(request) {
        paragraphs.extend(reference_fields(&tracks, names));
        let style = placeholder("the style of the whole video, in a sentence or two");
        paragraphs.push(format!("{DETAILED_DESCRIPTION}:\n{style}\n{shots}"));
        '\n'
    } else {
        paragraphs.push(format!("{DESCRIPTION}: {shots}"));
        ' '
    };
    for (field, hint) in [
        (SOUNDSCAPE, "1 to 4 sentences on the ambience and the sounds of the action, without the speech"),
        (MUSIC, "1 to 3 sentences on the score's instruments and tempo, or N/A for none"),
    ] {
        paragraphs.push(format!("{field}:{separator}{}", placeholder(hint)));
    }
    paragraphs.join("\n\n")
}

fn keyframe_line(tracks: &[Track], frames: u32, last_shot: u32) -> Option<String> {
    let has = |role| tracks.iter().any(|track| track.role == role);
    let ending = format!("aligns with the {}{ALIGNMENT_END}", seconds(frames));
    match (has(Role::FirstFrame), has(Role::LastFrame)) {
        (false, false) => None,
        (true, false) => Some(FIRST_FRAME_LINE.into()),
        (false, true) => Some(format!("{ALIGNMENT_START} — <Picture 1> (from [Shot {last_shot}]) {ending}")),
        (true, true) => Some(format!(
            "{ALIGNMENT_START} — Picture 1 (from Shot 1) aligns with the 0.00-second mark of the target video; \
             Picture 2 (from Shot {last_shot}) {ending}"
        )),
    }
}

fn without_keyframe_line(text: &str) -> &str {
    let after_alignment = || Some(text.strip_prefix(ALIGNMENT_START)?.split_once(ALIGNMENT_END)?.1);
    text.strip_prefix(FIRST_FRAME_LINE).or_else(after_alignment).unwrap_or(text).trim_start()
}

fn shots(request: &Request, tracks: &[Track], names: &[String], continues: bool, text: &str) -> String {
    let (before, text) = text.split_once(FIRST_SHOT).unwrap_or(("", text));
    let mut parts = vec![format!("{before}{FIRST_SHOT}")];
    if continues {
        let overlap = seconds(OVERLAP_FRAMES);
        parts.push(placeholder(&format!("how the earlier shot ends, which is the first {overlap} seconds here")));
    }
    if !text.is_empty() {
        parts.push(text.trim_start().into());
        return parts.join(" ");
    }

    let keyframe = |role, verb| {
        let track = tracks.iter().find(|track| track.role == role)?;
        let hint = placeholder(&format!("what {} shows", name_of(track, names)));
        Some(format!("The shot {verb} on {}: {hint}.", track.label))
    };
    let look =
        if has_references(request) { "the framing and each subject by its label" } else { "the style and framing" };
    parts.push(placeholder(look));
    parts.extend(keyframe(Role::FirstFrame, "opens"));
    parts.push(placeholder(&format!("the action and the camera's moves, up to {} seconds", seconds(request.frames))));
    parts.push(placeholder("any speech, as: She (S1) says <d>[English] Hello.</d>"));
    parts.extend(keyframe(Role::LastFrame, "closes"));
    parts.join(" ")
}

/// The three fields before the description. They assume the commonest use: a picture gives a subject that is kept as
/// it is, and a clip or a sound is followed and not copied.
fn reference_fields(tracks: &[Track], names: &[String]) -> [String; 3] {
    let (mut definitions, mut retention) = (format!("{DEFINITIONS}:"), format!("{RETENTION}:"));
    for track in tracks {
        let (label, name) = (track.label, name_of(track, names));
        let (defined, hint, marker) = match label.kind {
            Kind::Picture | Kind::Subject => (
                Label { kind: Kind::Subject, ..label },
                format!("who or what to take from {name}, and how it looks"),
                " (appears in [Shot 1]): fully_preserved",
            ),
            Kind::Video => (
                label,
                format!("what {name} is for: motion to follow, or a clip to edit or continue"),
                ": weak_reference",
            ),
            Kind::Audio => {
                let owner = if track.is_soundtrack { "the sound of " } else { "" };
                (label, format!("what {owner}{name} is for: a voice, music or ambience"), ": reference")
            }
        };
        let source = if defined == label { String::new() } else { format!(", from {label}") };
        definitions += &format!("\n{defined} is {}{source}.", placeholder(&hint));
        retention += &format!("\n{defined}{marker} - {}.", placeholder("what is kept of it"));
    }
    let has_sound = tracks.iter().any(|track| track.label.kind == Kind::Audio);
    let tasks = if has_sound { "reference generation + audio reference" } else { "reference generation" };
    let summary = placeholder("the video in a few sentences, with the labels above");
    [definitions, format!("{SUMMARY}:\n[{tasks}] {summary}"), retention]
}

fn placeholder(hint: &str) -> String {
    format!("{PLACEHOLDER_START}{hint}{PLACEHOLDER_END}")
}

/// A brace in a file's name could end its placeholder early.
fn name_of(track: &Track, names: &[String]) -> String {
    let name = names.get(track.item).map_or("the file", String::as_str);
    name.replace(|character| is_unprintable(character) || matches!(character, '{' | '}'), "?")
}

#[cfg(test)]
mod tests {
    use super::super::labels::tests::*;
    use super::super::slips::slips;
    use super::*;
    use h3run_plan::Condition;

    fn skeleton_for(items: &[Condition], continues: bool, text: Option<&str>) -> String {
        let names = Vec::from_iter((0..items.len()).map(|index| format!("file{index}")));
        skeleton(&request_with(items), &names, continues, text)
    }

    fn filled(skeleton: &str) -> String {
        let parts = skeleton.split(PLACEHOLDER_START).map(|part| part.rsplit(PLACEHOLDER_END).next().unwrap());
        Vec::from_iter(parts).join("Snow")
    }

    #[test]
    fn plain_text_goes_into_the_description() {
        assert_eq!(
            filled(&skeleton_for(&[], false, Some(" A fox.\n"))),
            "integrated_multimodal_description: [Shot 1] A fox.\n\noverall_soundscape: Snow\n\nnon_diegetic_music: Snow"
        );
        let with_references = filled(&skeleton_for(&[PICTURE], false, Some("A fox.")));
        assert!(with_references.contains("\n\ndetailed_description:\nSnow\n[Shot 1] A fox.\n\n"));
    }

    #[test]
    fn keyframes_open_with_their_fixed_line() {
        let line = |items, text| skeleton_for(items, false, text).split("\n\n").next().unwrap().to_owned();
        assert_eq!(line(&[FIRST], None), FIRST_FRAME_LINE);
        assert_eq!(
            line(&[LAST], Some("[Shot 1] A fox. [Shot 2] At 00:02.000, a hen.")),
            "How the reference pictures align with the target video — <Picture 1> (from [Shot 2]) aligns with the \
             5.17-second mark of the target video."
        );
        assert_eq!(
            line(&[FIRST, LAST], None),
            "How the reference pictures align with the target video — Picture 1 (from Shot 1) aligns with the \
             0.00-second mark of the target video; Picture 2 (from Shot 1) aligns with the 5.17-second mark of the \
             target video."
        );
    }

    #[test]
    fn each_reference_is_defined_beside_its_files_name() {
        let skeleton = skeleton_for(&[GUIDE, CLIP, PICTURE, SOUND], false, None);
        let lines = Vec::from_iter(skeleton.lines().skip(1));
        let expected =
            [("<Audio 1>", "file1"), ("<Video 1>", "file1"), ("<Picture 1>", "file2"), ("<Audio 2>", "file3")];
        for (line, (label, name)) in lines.iter().zip(expected) {
            assert!(line.contains(label) && line.contains(name), "{line}");
        }
        assert!(!skeleton.contains("file0"));
    }

    #[test]
    fn a_shot_that_continues_describes_the_overlap_first() {
        for text in [None, Some("A fox."), Some("[Shot 1] A fox.")] {
            let skeleton = skeleton_for(&[], true, text);
            assert!(skeleton.contains(": [Shot 1] {{how the earlier shot ends, which is the first 1.62 seconds"));
            assert_eq!(skeleton.matches(FIRST_SHOT).count(), 1);
        }
    }

    #[test]
    fn a_structured_prompt_only_gets_the_right_keyframe_line() {
        let fields = filled(&skeleton_for(&[], false, Some("A fox.")));
        let with_first = skeleton_for(&[FIRST], false, Some(&fields));
        assert_eq!(with_first, format!("{FIRST_FRAME_LINE}\n\n{fields}"));
        assert_eq!(skeleton_for(&[LAST], false, Some(&with_first)), skeleton_for(&[LAST], false, Some(&fields)));
    }

    #[test]
    fn a_skeletons_only_slip_is_its_placeholders_and_it_is_not_wrapped_twice() {
        let texts = [None, Some(""), Some("fox"), Some("[Shot 1] A fox. [Shot 2] At 00:02.000, a hen.")];
        for (items, text) in MODES.into_iter().flat_map(|items| texts.map(|text| (items, text))) {
            for continues in [false, true] {
                let (request, blank) = (request_with(items), skeleton_for(items, continues, text));
                let warnings = slips(&blank, &request);
                assert!(matches!(&warnings[..], [only] if only.contains("placeholder")), "{blank}\n{warnings:?}");
                let prompt = filled(&blank);
                assert_eq!(slips(&prompt, &request), [""; 0], "{prompt}");
                assert_eq!(skeleton_for(items, continues, Some(&prompt)), prompt);
            }
        }
    }

    #[test]
    fn any_text_and_any_names_give_a_skeleton() {
        for (index, jumble) in jumbles(500).enumerate() {
            let request = request_with(MODES[index % MODES.len()]);
            assert!(is_structured(&skeleton(&request, &[], index % 2 == 0, Some(&jumble))), "{jumble:?}");
            let named = skeleton(&request, &vec![jumble; 5], false, None);
            assert_eq!(slips(&filled(&named), &request), [""; 0], "{named:?}");
        }
    }
}
