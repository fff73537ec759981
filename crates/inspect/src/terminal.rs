//! Output for people: text from outside made harmless, colour, and word of a long wait.

use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal, Write as _};
use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, interval_at};

const FIRST_PROGRESS: Duration = Duration::from_secs(2);
const PROGRESS_PERIOD: Duration = Duration::from_secs(10);

/// One line, with whatever could drive a terminal, forge a line or reorder text written as `\u001b`.
pub fn harmless(text: impl Display) -> String {
    let mut line = String::new();
    for character in text.to_string().chars() {
        if is_unsafe(character) {
            write!(line, "\\u{:04x}", u32::from(character)).ok();
        } else {
            line.push(character);
        }
    }
    line
}

/// Control characters, Unicode's line separators, and the invisible marks that join or reorder text.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(character, '\u{2060}'..='\u{206f}' | '\u{feff}')
}

/// Indented JSON that is safe on a terminal, and that parses to the same value.
pub fn json(value: &impl Serialize) -> serde_json::Result<String> {
    Ok(serde_json::to_string_pretty(value)?.lines().map(|line| harmless(line) + "\n").collect())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Strong,
    Faint,
    Good,
    Warning,
    Bad,
}

/// Text for standard output. Everything that goes in is made [`harmless`].
#[derive(Debug, Default)]
pub struct Page {
    text: String,
    has_colour: bool,
}

impl Page {
    /// In colour if standard output is a terminal that wants it. The default page has none.
    pub fn for_stdout() -> Self {
        let is_unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self { text: String::new(), has_colour: io::stdout().is_terminal() && !is_unwanted }
    }

    /// Adds to the current line.
    pub fn span(&mut self, tone: Tone, text: impl Display) -> &mut Self {
        let code = match tone {
            _ if !self.has_colour => None,
            Tone::Plain => None,
            Tone::Strong => Some(1),
            Tone::Faint => Some(2),
            Tone::Bad => Some(31),
            Tone::Good => Some(32),
            Tone::Warning => Some(33),
        };
        self.text += &match code {
            Some(code) => format!("\x1b[{code}m{}\x1b[0m", harmless(text)),
            None => harmless(text),
        };
        self
    }

    /// Adds to the current line, and ends it.
    pub fn line(&mut self, tone: Tone, text: impl Display) -> &mut Self {
        self.span(tone, text).end()
    }

    pub fn end(&mut self) -> &mut Self {
        self.text.push('\n');
        self
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

/// Writes a [`Page`] or [`json`] to standard output. A reader that has left, such as `head`, is no error.
pub fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Writes one harmless line to standard error.
pub fn note(text: impl Display) {
    writeln!(io::stderr(), "{}", harmless(text)).ok();
}

/// An error and its causes, without those that the text so far has quoted.
pub fn causes(error: &anyhow::Error) -> String {
    error.chain().skip(1).map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    })
}

/// Says on standard error what is being waited for, if `work` takes long.
pub async fn progress<T>(doing: &str, work: impl Future<Output = T>) -> T {
    let start = Instant::now();
    let mut ticks = interval_at(start + FIRST_PROGRESS, PROGRESS_PERIOD);
    let mut work = std::pin::pin!(work);
    loop {
        tokio::select! {
            biased;
            done = &mut work => return done,
            _ = ticks.tick() => note(format_args!("{doing} ({} s)", start.elapsed().as_secs())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\nb\r\u{1b}[2J\u{9b}\u{7f}\u{202e}\u{2066}\u{200f}é";

    #[test]
    fn a_page_holds_no_escape_but_its_own() {
        let mut page = Page { has_colour: true, ..Page::default() };
        page.line(Tone::Bad, HOSTILE);
        assert_eq!(
            page.as_str(),
            "\x1b[31ma\\u000ab\\u000d\\u001b[2J\\u009b\\u007f\\u202e\\u2066\\u200fé\x1b[0m\n"
        );
    }

    #[test]
    fn json_is_harmless_and_means_the_same() {
        let text = json(&[HOSTILE]).unwrap();
        assert!(!text.chars().any(|character| character != '\n' && is_unsafe(character)));
        assert_eq!(serde_json::from_str::<[String; 1]>(&text).unwrap(), [HOSTILE]);
    }
}
