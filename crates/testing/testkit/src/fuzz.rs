//! Strategies that damage valid input, for testing parsers with `proptest`.
//!
//! Every run tries the same cases. `LAZULI_FUZZ_SCALE=100` tries a hundred times as many.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, TestRng, TestRunner};

/// Text that has broken parsers: separators, numbers at the edge of a type, and characters whose
/// length changes with their case.
#[rustfmt::skip]
const AWKWARD: &[&str] = &[
    "", " ", "\t", "\n", "\r\n", "\0", "\u{1b}[2J", "\u{feff}", "\u{202e}", "é", "İ", "ß", "\u{212a}", "🦀",
    ",", ":", "=", "/", "//", "..", "/../", ".", "-", "_", "+", "*", "?", "#", "%2f", "\\", "\"", "'",
    "{", "}", "[", "]", "&a ", "*a", "!", "|", "- ", ": ", "---\n", "null", "true", "NaN", "inf",
    "0", "-1", "1e308", "1e-308", "0.0000001", "255", "256", "65535", "65536", "2147483648", "4294967295",
    "4294967296", "9223372036854775807", "18446744073709551615", "99999999999999999999999",
    "/0", "/32", "/128", "::", "::ffff:1.2.3.4", "0.0.0.0",
];

pub fn pick<T: Copy>(random: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// Runs `test` on `cases` inputs, times `LAZULI_FUZZ_SCALE`. A failure shows a shrunken input.
#[track_caller]
#[expect(clippy::panic, reason = "it fails the test that calls it")]
pub fn check<S: Strategy>(cases: u32, inputs: S, test: impl Fn(S::Value)) {
    let scale = std::env::var("LAZULI_FUZZ_SCALE").map_or(Ok(1), |scale| scale.parse());
    let Ok(scale) = scale else { panic!("LAZULI_FUZZ_SCALE must be a whole number") };
    let config = Config {
        cases: cases.saturating_mul(scale),
        failure_persistence: None,
        ..Config::default()
    };
    let rng = TestRng::deterministic_rng(config.rng_algorithm);
    let run = |input| {
        test(input);
        Ok(())
    };
    if let Err(failure) = TestRunner::new_with_rng(config, rng).run(&inputs, run) {
        panic!("{failure}");
    }
}

/// One of the samples, with up to three kinds of damage.
pub fn damaged(samples: &[impl AsRef<str>]) -> BoxedStrategy<String> {
    let samples: Vec<_> = samples.iter().map(|it| it.as_ref().to_owned()).collect();
    (damage(), any::<Index>())
        .prop_map(move |(damage, at)| damage.apply(at.get::<String>(&samples), &samples))
        .boxed()
}

/// Up to three kinds of damage, for a text that is not known yet.
pub fn damage() -> impl Strategy<Value = Damage> {
    let edit = (0..9u8, any::<Index>(), 0..8usize, any::<Index>(), any::<char>());
    vec(
        edit.prop_map(|(kind, start, length, choice, letter)| Edit {
            kind,
            start,
            length,
            choice,
            letter,
        }),
        0..=3,
    )
    .prop_map(Damage)
}

/// The text with each ASCII letter in either case, as the bits say.
pub fn recased(text: &str, bits: u64) -> String {
    let recase = |(letter, at): (char, u32)| match bits.rotate_right(at) & 1 {
        1 => letter.to_ascii_uppercase(),
        _ => letter.to_ascii_lowercase(),
    };
    text.chars().zip(0..).map(recase).collect()
}

#[derive(Clone, Debug)]
pub struct Damage(Vec<Edit>);

#[derive(Clone, Debug)]
struct Edit {
    kind: u8,
    start: Index,
    length: usize,
    choice: Index,
    letter: char,
}

impl Damage {
    pub fn to(&self, text: &str) -> String {
        self.apply(text, &[text.into()])
    }

    fn apply(&self, text: &str, samples: &[String]) -> String {
        let mut text: Vec<char> = text.chars().collect();
        for Edit { kind, start, length, choice, letter } in &self.0 {
            let start = start.index(text.len() + 1);
            let end = text.len().min(start + length);
            let (part, awkward) = (String::from_iter(&text[start..end]), *choice.get(AWKWARD));
            let (range, new) = match kind {
                0 => (start..end, String::new()),
                1 => (start..text.len(), String::new()),
                2 => (start..end, part.repeat(*choice.get(&[2, 3, 40]))),
                3 => (start..end, part.to_uppercase()),
                4 => (start..end, letter.to_string()),
                5 => (start..start, choice.get(samples).clone()),
                6 => (0..text.len(), awkward.into()),
                7 => (start..end, awkward.into()),
                _ => (start..start, awkward.into()),
            };
            text.splice(range, new.chars());
        }
        String::from_iter(text)
    }
}

/// Fails when dropped unless some inputs were taken and some refused. Without both, a test of what
/// follows parsing would pass on nothing.
#[derive(Default)]
pub struct Tally {
    taken: Cell<u64>,
    refused: Cell<u64>,
}

impl Tally {
    pub fn count<T>(&self, parsed: Option<T>) -> Option<T> {
        if parsed.is_some() { &self.taken } else { &self.refused }.update(|count| count + 1);
        parsed
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        let (taken, refused) = (self.taken.get(), self.refused.get());
        let is_mixed = taken.min(refused) * 50 > taken + refused;
        assert!(is_mixed || std::thread::panicking(), "{taken} taken and {refused} refused");
    }
}
