//! Compiles a config's regexes, within a limit on their memory.

use anyhow::{Result, anyhow, ensure};
use regex_automata::{meta::Regex, nfa::thompson::WhichCaptures};

const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_BYTES_OF_ONE: usize = 10 << 20;
const MAX_BYTES_OF_ALL: usize = 32 << 20;

/// A regex, which compares by its text.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    regex: Regex,
}

/// Counts the memory that one config's regexes take. A short one can take megabytes, as `\w{150}` does.
#[derive(Clone, Copy, Debug, Default)]
pub struct PatternBudget {
    used: usize,
}

impl Pattern {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn is_match(&self, text: &str) -> bool {
        self.regex.is_match(text)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Pattern {}

impl PatternBudget {
    /// Compiles a regex, and counts its memory. The caller must [`check`](Self::check) now and then.
    pub fn compile(&mut self, text: &str) -> Result<Pattern> {
        ensure!(text.len() <= MAX_TEXT_BYTES, "the regex is over the limit of 16 KiB");
        let config =
            Regex::config().which_captures(WhichCaptures::Implicit).nfa_size_limit(Some(MAX_BYTES_OF_ONE));
        // The faster engines each grow a cache of up to megabytes, which the budget would not count.
        let config = config.hybrid(false).onepass(false).backtrack(false);
        let built = Regex::builder().configure(config).build(text);
        // One that proves too large has taken as long to compile as the largest that fits.
        self.used += built.as_ref().map_or_else(|error| error.size_limit().unwrap_or(0), Regex::memory_usage);
        let regex = built.map_err(|error| {
            let syntax = error.syntax_error().map(ToString::to_string);
            let cause = syntax.as_deref().unwrap_or("compiled, it is over the limit of 10 MiB");
            let cause = cause.lines().last().unwrap_or_default().trim_start_matches("error: ");
            anyhow!("invalid regex {text:?}: {cause}")
        })?;
        Ok(Pattern { text: text.into(), regex })
    }

    /// Fails if the regexes so far take too much memory.
    pub fn check(self) -> Result<()> {
        ensure!(
            self.used <= MAX_BYTES_OF_ALL,
            "compiled, its regexes are over the limit of 32 MiB; `\\w` takes in all of Unicode, so write `[[:word:]]`"
        );
        Ok(())
    }
}
