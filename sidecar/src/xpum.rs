//! From xpumanager's /metrics body to a reading, without I/O.

mod model;
mod rows;
mod sieve;

use std::{collections::BTreeMap, sync::Arc};

use self::rows::Rows;
pub use self::sieve::Sieve;
use crate::{
    failure::{Cause, Failure},
    reading::Reading,
};

/// A body with holes is believed once this many in a row agree.
pub const AGREEING_SCRAPES: usize = 3;

#[derive(Default)]
pub struct Interpreter {
    last: Option<Parsed>,
    repeats: usize,
    /// The latest status of each device's ports. A lost row does not mean that a fault has gone.
    ports: BTreeMap<Option<u32>, bool>,
}

struct Parsed {
    lines: Vec<u8>,
    rows: Rows,
    reading: Arc<Reading>,
}

impl Interpreter {
    /// Takes failed scrapes too, because they end a run of agreeing ones.
    pub fn accept(&mut self, scrape: Result<Sieve, Failure>) -> Result<Arc<Reading>, Failure> {
        let result = scrape.and_then(|sieve| self.interpret(sieve));
        if result.as_ref().is_err_and(|failure| failure.cause != Cause::Incomplete) {
            self.repeats = 0;
        }
        result
    }

    fn interpret(&mut self, sieve: Sieve) -> Result<Arc<Reading>, Failure> {
        let lines = sieve.finish()?;
        // Parsing costs several times the rest of a scrape, and these lines hardly ever change.
        let parsed = match self.last.take() {
            Some(last) if last.lines == lines => last,
            last => {
                let rows = Rows::parse(&lines)?;
                if last.is_none_or(|last| last.rows != rows) {
                    self.repeats = 0;
                }
                let is_listed =
                    |device: &Option<u32>| rows.tiles.iter().any(|tile| Some(tile.device) == *device);
                self.ports.retain(|device, _| rows.promises_ports && is_listed(device));
                self.ports.extend(&rows.ports);
                Parsed { reading: Arc::new(model::build(&rows, &self.ports)), rows, lines }
            }
        };
        let parsed = self.last.insert(parsed);
        self.repeats = self.repeats.saturating_add(1);
        match parsed.rows.check_whole() {
            Err(failure) if failure.cause != Cause::Incomplete || self.repeats < AGREEING_SCRAPES => {
                Err(failure)
            }
            _ => Ok(parsed.reading.clone()),
        }
    }
}

#[cfg(test)]
mod tests;
