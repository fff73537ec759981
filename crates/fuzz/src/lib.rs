//! Seeded damage to valid input, for testing parsers.
//!
//! Every run tries the same cases. `LAZULI_FUZZ_SCALE=100` tries a hundred times as many.

use std::fmt::Debug;

pub use fastrand::Rng;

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

/// One seed's choices. If the test panics while it lives, it prints the seed and what was noted.
pub struct Case {
    pub rng: Rng,
    seed: u64,
    notes: Vec<String>,
}

/// `count` cases, times `LAZULI_FUZZ_SCALE`.
pub fn cases(count: u64) -> impl Iterator<Item = Case> {
    let scale = std::env::var("LAZULI_FUZZ_SCALE").map_or(Ok(1), |scale| scale.parse());
    assert!(scale.is_ok(), "LAZULI_FUZZ_SCALE must be a whole number");
    (0..count * scale.unwrap_or(1)).map(|seed| Case {
        rng: Rng::with_seed(seed),
        seed,
        notes: Vec::new(),
    })
}

impl Case {
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    pub fn note<T: Debug>(&mut self, input: T) -> T {
        self.notes.push(format!("{input:?}"));
        input
    }

    /// One of the samples, with up to three kinds of damage.
    pub fn damaged(&mut self, samples: &[&str]) -> String {
        let mut text: Vec<char> = self.pick(samples).chars().collect();
        for _ in 0..self.rng.usize(..=3) {
            let start = self.rng.usize(..=text.len());
            let end = text.len().min(start + self.rng.usize(..8));
            let part = String::from_iter(&text[start..end]);
            let (range, new) = match self.rng.u8(..9) {
                0 => (start..end, String::new()),
                1 => (start..text.len(), String::new()),
                2 => (start..end, part.repeat(self.pick(&[2, 3, 40]))),
                3 => (start..end, part.to_uppercase()),
                4 => (start..end, self.rng.char(..).into()),
                5 => (start..start, self.pick(samples).into()),
                6 => (0..text.len(), self.pick(AWKWARD).into()),
                7 => (start..end, self.pick(AWKWARD).into()),
                _ => (start..start, self.pick(AWKWARD).into()),
            };
            text.splice(range, new.chars());
        }
        self.note(String::from_iter(text))
    }

    /// The same text, with each ASCII letter in either case.
    pub fn recased(&mut self, text: &str) -> String {
        let recase = |c: char| match self.rng.bool() {
            true => c.to_ascii_uppercase(),
            false => c.to_ascii_lowercase(),
        };
        text.chars().map(recase).collect()
    }
}

impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {} made:\n{}", self.seed, self.notes.join("\n"));
        }
    }
}

/// Fails when dropped unless some inputs were taken and some refused. Without both, a test of what
/// follows parsing would pass on nothing.
#[derive(Default)]
pub struct Tally {
    taken: u64,
    refused: u64,
}

impl Tally {
    pub fn count<T>(&mut self, parsed: Option<T>) -> Option<T> {
        *if parsed.is_some() { &mut self.taken } else { &mut self.refused } += 1;
        parsed
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        let Self { taken, refused } = *self;
        let is_mixed = taken.min(refused) * 50 > taken + refused;
        assert!(is_mixed || std::thread::panicking(), "{taken} taken and {refused} refused");
    }
}
