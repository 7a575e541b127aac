//! Two flags are given the same file, directly and through links. No input may change, and no output replace another.

use super::checks::has_ffmpeg;
use super::tensors::{self, Dice};
use super::{Run, SMALL, Sandbox};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

/// The flags that write, each with an ending that it takes.
const OUTPUTS: [(&str, &str); 7] = [
    ("--output", ".mp4"),
    ("--preview", ".png"),
    ("--sheet", ".png"),
    ("--save-latents", ""),
    ("--dump", ""),
    ("--report", ""),
    ("--save-frames", ""),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Directly,
    SymbolicLink,
    HardLink,
}

const WAYS: [Way; 3] = [Way::Directly, Way::SymbolicLink, Way::HardLink];

/// The flags of a command that take a path, from its help, so that a new one cannot be forgotten here.
fn path_flags(sandbox: &Sandbox, command: &str) -> Vec<String> {
    let help = sandbox.run(&format!("{command} --help")).succeeds().stdout;
    let flags = help.lines().filter(|line| line.trim_start().starts_with('-')).filter_map(|line| {
        let mut words = line.split_whitespace().skip_while(|word| !word.starts_with("--"));
        let (flag, value) = (words.next()?, words.next().filter(|value| value.starts_with('<'))?);
        ["FILE", "FOLDER", "PATH", "PICTURE", "VIDEO"].iter().any(|word| value.contains(word)).then(|| flag.into())
    });
    flags.collect()
}

/// For a flag that reads: a good file for it, and its words, with `@` in that file's place. A flag that takes a folder
/// has no `@`, and the file is one that it reads there.
fn input_of(flag: &str) -> (&'static str, String) {
    let (file, value) = match flag {
        "--prompt-file" => ("prompt", "@"),
        "--batch" | "--film" => ("lines", "@"),
        "--like" => ("made.mp4", "@"),
        "--plan" => ("plan.toml", "@"),
        "--image" | "--last-image" | "--reference-image" => ("wide.png", "@"),
        "--guide" => ("wide.png", "0:@"),
        "--mask" => ("wide.png", "@ --source other.st"),
        "--reference-video" => ("made.mp4", "@"),
        "--reference-audio" => ("voice.wav", "@ --reference-image other.png"),
        "--soundtrack" | "--music" => ("voice.wav", "@"),
        "--source" => ("take.st", "@ --strength 0.5"),
        "--continue" => ("take.st", "@ --num-frames 56"),
        "--lora" => ("style.safetensors", "@:0.5"),
        "--decoder" => ("model/vae_approx/taeh3.safetensors", "@"),
        "--upscaler" => (super::drafts::UPSCALER, "@"),
        "--tokenizer" => ("model/tokenizer/tokenizer.json", "@"),
        "--model-path" => ("model/transformer/shard-0.safetensors", "model"),
        "--transformer" => ("parts/transformer/config.json", "parts/transformer"),
        "--text-encoder" => ("parts/text_encoder/shard-1.safetensors", "parts"),
        "--vae" => ("parts/vae/shard-0.safetensors", "parts/vae"),
        "--audio-vae" => ("parts/audio_vae/diffusion_pytorch_model.safetensors", "parts/audio_vae"),
        _ => panic!("{flag} takes a path: add it here if it reads that, or to OUTPUTS if it writes it"),
    };
    (file, format!("{flag} {value}"))
}

/// With every file that [`input_of`] names.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with_upscaler();
    sandbox.add_light_decoder();
    fs::rename(Sandbox::new().path("model"), sandbox.path("parts")).unwrap();
    sandbox.generate("--num-frames 39 -o made.mp4 --save-latents take.st").succeeds();
    sandbox.write("other.st", sandbox.read("take.st"));
    sandbox.write("prompt", "fox");
    sandbox.write("lines", r#"{"prompt": "fox"}"#);
    sandbox.write("plan.toml", super::planning::ENVELOPE);
    sandbox.write("voice.wav", include_bytes!("../golden/inputs/voice.wav"));
    for name in ["wide.png", "other.png"] {
        image::GrayImage::from_pixel(32, 32, image::Luma([255])).save(sandbox.path(name)).unwrap();
    }
    tensors::write(&sandbox.path("style.safetensors"), &super::loras::comfy_lora(), &[]);
    sandbox
}

/// Each file's inode, size and time of modification. Writing to a file or replacing it changes them.
fn snapshot(folder: &Path) -> BTreeMap<PathBuf, (u64, u64, i64, i64)> {
    let mut files = BTreeMap::new();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        let found = entry.metadata().unwrap();
        if found.is_dir() {
            files.extend(snapshot(&entry.path()));
        } else {
            files.insert(entry.path(), (found.ino(), found.len(), found.mtime(), found.mtime_nsec()));
        }
    }
    files
}

/// One of the ways to write a path.
fn spelt(sandbox: &Sandbox, dice: &mut Dice, path: &str) -> String {
    match dice.below(4) {
        0 => path.into(),
        1 => format!("./{path}"),
        2 => format!("model/../{path}"),
        _ => sandbox.path(path).to_str().unwrap().into(),
    }
}

/// Gives `file` the second name `name` if `way` is a link. Returns the name that leads to it in that way.
fn reach<'a>(sandbox: &Sandbox, way: Way, file: &'a str, name: &'a str) -> &'a str {
    match way {
        Way::Directly => return file,
        Way::SymbolicLink => symlink(sandbox.path(file), sandbox.path(name)).unwrap(),
        Way::HardLink => fs::hard_link(sandbox.path(file), sandbox.path(name)).unwrap(),
    }
    name
}

/// Runs a command that must be refused by naming `flag`, and must leave every file as it was.
#[track_caller]
fn assert_refused(sandbox: &Sandbox, words: &str, flag: &str, causes: &[&str]) {
    let before = snapshot(&sandbox.path(""));
    let run = sandbox.run(words);
    let message = run.stderr.split_once("error: ").map_or("", |(_, message)| message);
    let has_cause = message.contains(flag) && causes.iter().any(|cause| message.contains(cause));
    assert!(run.status == Some(2) && has_cause, "{words}: {run:?}");
    assert!(snapshot(&sandbox.path("")) == before, "{words}");
}

/// `start` is the command, with all that it needs but the two flags.
fn try_pair(sandbox: &Sandbox, dice: &mut Dice, start: &str, (file, reading): (&str, &str), output: (&str, &str)) {
    let (flag, ending) = output;
    let bytes = sandbox.read(file);
    for way in WAYS {
        // Files count by their contents, so an input can have any ending that the output needs.
        fs::create_dir_all(sandbox.path("case/frames")).unwrap();
        let (copy, link) = (format!("case/frames/input{ending}"), format!("case/link{ending}"));
        let input = if reading.contains('@') { &copy } else { file };
        sandbox.write(&copy, &bytes);
        let mut names = [input, reach(sandbox, way, input, &link)];
        if reading.contains('@') && dice.below(2) == 0 {
            names.reverse();
        }
        let [read, written] = names;
        let written = if flag == "--save-frames" { written.rsplit_once('/').unwrap().0 } else { written };
        let reading = reading.replace('@', &spelt(sandbox, dice, read));
        let words = format!("{start} {reading} {flag} {}", spelt(sandbox, dice, written));
        let can_name_it = written.ends_with(ending);
        assert_refused(sandbox, &words, flag, &[if can_name_it { "would also replace" } else { ending }]);
        fs::remove_dir_all(sandbox.path("case")).unwrap();
    }
}

#[test]
fn no_output_replaces_what_any_flag_reads() {
    let (sandbox, mut dice, has_ffmpeg) = (sandbox(), Dice(23), has_ffmpeg());
    for command in ["", "decode take.st"] {
        let flags = path_flags(&sandbox, command);
        let outputs = Vec::from_iter(OUTPUTS.into_iter().filter(|output| flags.contains(&output.0.into())));
        assert!(outputs.len() >= 4 && flags.len() > 12, "{flags:?}");
        for flag in flags.iter().filter(|flag| !OUTPUTS.iter().any(|output| output.0 == *flag)) {
            let (file, reading) = input_of(flag);
            let needs_ffmpeg = ["--reference-video", "--reference-audio", "--soundtrack"].contains(&flag.as_str());
            let start = match (command, flag.as_str()) {
                _ if needs_ffmpeg && !has_ffmpeg => continue,
                ("", "--prompt-file") => format!("--model-path model {SMALL}"),
                ("", _) => format!("--model-path model -p fox {SMALL}"),
                // `decode` refuses this flag, whatever it names.
                (_, "--plan") => continue,
                _ => format!("{command} --model-path model --device cpu"),
            };
            for &output in &outputs {
                try_pair(&sandbox, &mut dice, &start, (file, &reading), output);
            }
        }
        if !command.is_empty() {
            for output in outputs {
                try_pair(&sandbox, &mut dice, "decode --device cpu", ("take.st", "@"), output);
            }
        }
    }
}

#[test]
fn no_two_outputs_share_a_file() {
    let (sandbox, mut dice) = (Sandbox::new(), Dice(24));
    let causes = ["same file", "go inside it", "something else is there", "not an ordinary file", ".mp4", ".png"];
    for (index, (first, first_ending)) in OUTPUTS.into_iter().enumerate() {
        for (second, second_ending) in OUTPUTS.into_iter().skip(index + 1) {
            // Only a hard link needs the file to exist.
            for (way, exists) in WAYS.map(|way| (way, true)).into_iter().chain([0, 1].map(|at| (WAYS[at], false))) {
                fs::create_dir(sandbox.path("case")).unwrap();
                let (file, link) = (format!("case/file{first_ending}"), format!("case/link{second_ending}"));
                if exists {
                    sandbox.write(&file, "mine");
                }
                let names = [&file, reach(&sandbox, way, &file, &link)].map(|name| spelt(&sandbox, &mut dice, name));
                let words = format!("--model-path model -p fox {SMALL} {first} {} {second} {}", names[0], names[1]);
                let is_plain = second != "--save-frames" && names[1].ends_with(second_ending);
                assert_refused(&sandbox, &words, "--", if is_plain { &causes[..1] } else { &causes });
                fs::remove_dir_all(sandbox.path("case")).unwrap();
            }
        }
    }
    assert_refused(&sandbox, &format!("--model-path model -p fox {SMALL} -o new --dump new"), "--dump", &["inside"]);
}

#[test]
fn files_that_no_flag_names_directly_are_inputs_too() {
    let sandbox = sandbox();
    let refused = |flags: &str, flag: &str| {
        assert_refused(&sandbox, &format!("--model-path model {SMALL} {flags}"), flag, &["would also replace"]);
    };
    sandbox.generate("--image wide.png -o with-image.mp4").succeeds();
    refused("--like with-image.mp4 --preview wide.png", "--preview");
    refused("-p fox --report model/scheduler/scheduler_config.json", "--report");
    refused("-p fox --transformer parts/transformer --dump parts/scheduler/scheduler_config.json", "--dump");
    fs::create_dir(sandbox.path("model/loras")).unwrap();
    sandbox.write("model/loras/named.safetensors", sandbox.read("style.safetensors"));
    refused("-p fox --lora named --save-latents model/loras/named.safetensors", "--save-latents");
    fs::create_dir_all(sandbox.path("hf/hub/models--a--b/snapshots/1")).unwrap();
    sandbox.write("hf/hub/blob", "weights");
    symlink(sandbox.path("hf/hub/blob"), sandbox.path("hf/hub/models--a--b/snapshots/1/model.safetensors")).unwrap();
    refused("-p fox --dump hf/hub/blob", "--dump");
    assert_refused(&sandbox, "decode take.st --dump model/vae/shard-0.safetensors", "--dump", &["would also replace"]);

    // One line's output is another's input, even if that other line is bad and skipped.
    sandbox.write("photo.mp4", sandbox.read("wide.png"));
    sandbox.write("lines", "{\"output\": \"photo.mp4\"}\n{\"image\": \"photo.mp4\"}");
    refused("-p fox --batch lines", "line 1");
    sandbox.write("lines", "{\"output\": \"photo.mp4\"}\n{\"imge\": 1, \"guide\": [\"0:photo.mp4\"]}");
    refused("-p fox --batch lines --keep-going", "--guide on line 2");
    sandbox.generate("--report report").succeeds();
    sandbox.write("lines", r#"{"prompt_file": "report"}"#);
    refused("--batch lines --report report", "--report");
    refused("--film lines --report report", "--report");

    let mut piped = sandbox.command(&format!("--model-path model -p fox {SMALL} --image - --preview wide.png"));
    Run::of(piped.stdin(File::open(sandbox.path("wide.png")).unwrap())).fails(2, &["--preview", "would also replace"]);
    sandbox
        .run("demo --device cpu --keep-model new --dump new/vae/shard-0.safetensors")
        .fails(2, &["would also replace"]);
    sandbox.write_config("image = 'wide.png'");
    refused("-p fox --preview wide.png", "--preview");
    refused("-p fox --report config/h3run/config.toml", "--report");
    assert_refused(&sandbox, "plan --dump wide.png", "--dump", &["would also replace"]);
}

#[test]
fn outputs_may_lie_in_the_models_folder_and_inputs_may_share_a_file() {
    let sandbox = Sandbox::new();
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    let outputs =
        "-o model/a.mp4 --dump model/d.safetensors --save-latents model/l.safetensors --report model/index.json";
    for _ in 0..2 {
        sandbox.generate(&format!("{outputs} --image wide.png --last-image wide.png")).succeeds();
    }
}
