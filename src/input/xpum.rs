//! Turns xpumanager's /metrics body into a reading.

mod faults;
mod line_filter;
mod model;
mod rows;

use std::sync::Arc;

use self::rows::Rows;
pub use self::{
    line_filter::{LineFilter, TOPOLOGY},
    model::Scraped,
    rows::{Tile, XeLink, device_number},
};
use crate::{
    history::History,
    input::failure::{Cause, Failure},
};

/// A body with missing rows is believed once this many in a row agree.
pub const AGREEING_SCRAPES: usize = 3;

/// Parses one scrape after another, and remembers what it needs of the earlier ones.
#[derive(Default)]
pub struct ScrapeParser {
    /// The kept lines of the last scrape that was parsed, and what they say.
    last: Option<(Arc<[u8]>, Rows)>,
    repeats: usize,
    history: History,
}

impl ScrapeParser {
    pub fn new(history: History) -> Self {
        Self { history, ..Self::default() }
    }

    /// Makes the filter for the next scrape.
    pub fn filter(&self) -> LineFilter {
        LineFilter::after(self.last.as_ref().map(|(lines, _)| lines.clone()).unwrap_or_default())
    }

    /// Returns the reading of a scrape. It takes failed scrapes too, because they end a run of agreeing ones.
    pub fn accept(&mut self, scrape: Result<LineFilter, Failure>) -> Result<Scraped, Failure> {
        let result = scrape.and_then(|filter| self.parse(filter));
        if result.as_ref().is_err_and(|failure| failure.cause != Cause::Incomplete) {
            self.repeats = 0;
        }
        result
    }

    fn parse(&mut self, filter: LineFilter) -> Result<Scraped, Failure> {
        let lines = filter.finish()?;
        // Parsing costs several times the rest of a scrape, and these lines hardly ever change.
        let rows = match self.last.take() {
            Some((last_lines, rows)) if last_lines == lines => rows,
            last => {
                let rows = Rows::parse(&lines)?;
                if last.is_none_or(|(_, last_rows)| last_rows != rows) {
                    self.repeats = 0;
                }
                rows
            }
        };
        let (_, rows) = &*self.last.insert((lines, rows));
        self.repeats = self.repeats.saturating_add(1);
        let mut reading = self.history.update(|known| {
            if let Err(failure) = rows.check_whole().and_then(|()| faults::check_known_cards(rows, known))
                && (failure.cause != Cause::Incomplete || self.repeats < AGREEING_SCRAPES)
            {
                return Err(failure);
            }
            faults::record(rows, known);
            Ok(model::build(rows, known))
        })?;
        reading.warnings.extend(self.history.warnings());
        Ok(reading)
    }
}
