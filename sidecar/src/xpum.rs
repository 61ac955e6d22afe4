//! Turns xpumanager's /metrics body into a reading. No I/O.

mod line_filter;
mod model;
mod rows;

use std::{collections::BTreeMap, sync::Arc};

pub use self::line_filter::LineFilter;
use self::rows::Rows;
use crate::{
    failure::{Cause, Failure},
    reading::Reading,
};

/// A body with missing rows is believed once this many in a row agree.
pub const AGREEING_SCRAPES: usize = 3;

/// Parses one scrape after another, and remembers what it needs of the earlier ones.
#[derive(Default)]
pub struct ScrapeParser {
    last: Option<ParsedScrape>,
    repeats: usize,
    /// Says of each device whether a port was at fault when last seen. A lost row does not mean that a fault
    /// has gone.
    ports: BTreeMap<Option<u32>, bool>,
}

struct ParsedScrape {
    lines: Vec<u8>,
    rows: Rows,
    reading: Arc<Reading>,
}

impl ScrapeParser {
    /// Returns the reading of a scrape. It takes failed scrapes too, because they end a run of agreeing ones.
    pub fn accept(&mut self, scrape: Result<LineFilter, Failure>) -> Result<Arc<Reading>, Failure> {
        let result = scrape.and_then(|filter| self.parse(filter));
        if result.as_ref().is_err_and(|failure| failure.cause != Cause::Incomplete) {
            self.repeats = 0;
        }
        result
    }

    fn parse(&mut self, filter: LineFilter) -> Result<Arc<Reading>, Failure> {
        let lines = filter.finish()?;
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
                ParsedScrape { reading: Arc::new(model::build(&rows, &self.ports)), rows, lines }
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
