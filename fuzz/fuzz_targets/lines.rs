//! A line of a batch or a film. The settings of a good one must come back the same from their flags, as in a video's tags.

#![no_main]

use h3run::for_fuzzing::{Layer, LineFile, from_words, parse_line};

libfuzzer_sys::fuzz_target!(|text: &str| {
    check(text);
    // Few mutations keep JSON valid, so the input is also tried as a key and a string.
    if let Some((key, value)) = text.split_once('=') {
        check(&serde_json::json!({ key: value }).to_string());
    }
});

fn check(text: &str) {
    let mut keys = LineFile::Film.keys();
    // Tags hold no switch.
    keys.retain(|key| key != "no-soundtrack");
    if let (Ok(settings), _) = parse_line(text, &keys) {
        let flags = settings.flags().into_iter();
        let words = Vec::from_iter(flags.map(|flag| format!("--{}={}", flag.name, flag.value.unwrap_or_default())));
        assert_eq!(from_words(&words, &keys).unwrap().to_string(), settings.to_string());
    }
}
