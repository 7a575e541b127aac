//! The leader's answer to a follower, and a follower's greeting.

#![no_main]

use h3run::for_fuzzing::{Answer, Hello, Line};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    check(&[bytes, b"\n"].concat());
});

fn check(line: &[u8]) {
    _ = Line::over(line).read::<Hello>();
    if let Ok(Some(answer)) = Line::over(line).read::<Answer>()
        && let Err(error) = answer.into_id(1)
    {
        // The message repeats words from the network, which must not be able to drive the terminal.
        assert!(!error.to_string().contains(char::is_control));
    }
}
