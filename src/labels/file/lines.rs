//! Works out what a label file is to say next, and until when. No I/O.
//!
//! NFD applies an expiry to the lines below it. So the labels that say what the hardware is come first, and have none.

use std::time::{Duration, SystemTime};

use itertools::Itertools;

use crate::labels::{Labels, facts};

const EXPIRY: &str = "# +expiry-time=";
/// The file has whole seconds, and the clock is slewed.
const TOLERANCE: Duration = Duration::from_secs(2);

/// Represents one label in the file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    pub expires: Option<SystemTime>,
    pub text: String,
}

impl Line {
    pub fn key(&self) -> &str {
        self.text.split('=').next().unwrap_or_default()
    }
}

/// Reads a file's labels. Those below an expiry that cannot be read count as expired.
pub fn parse(text: &str) -> Vec<Line> {
    let mut expires = None;
    let mut lines = Vec::new();
    for text in text.lines().map(str::trim).filter(|text| !text.is_empty()) {
        if let Some(time) = text.strip_prefix(EXPIRY) {
            expires = Some(humantime::parse_rfc3339(time).unwrap_or(SystemTime::UNIX_EPOCH));
        } else if !text.starts_with('#') {
            lines.push(Line { expires, text: text.into() });
        }
    }
    lines
}

pub fn render(lines: &[Line]) -> String {
    let section = |lines: &[Line]| {
        let header =
            lines[0].expires.map(|time| format!("{EXPIRY}{}", humantime::format_rfc3339_seconds(time)));
        header.iter().chain(lines.iter().map(|line| &line.text)).join("\n") + "\n"
    };
    lines.chunk_by(|a, b| a.expires == b.expires).map(section).collect()
}

/// Returns the lines that are to replace the `stored` ones, unless those will do.
///
/// `age` says how long ago a key was last known, by a clock that nobody sets. That limits how long its line may stay.
pub fn next(
    stored: &[Line],
    labels: &Labels,
    expiry: Option<Duration>,
    now: SystemTime,
    age: impl Fn(&str) -> Duration,
) -> Option<Vec<Line>> {
    let is_unknown = |line: &&Line| labels.unknown.iter().any(|start| line.key().starts_with(start));
    let kept = stored.iter().filter(is_unknown).filter_map(|line| {
        let latest = expiry.map(|expiry| now + expiry.saturating_sub(age(line.key())));
        let expires = line.expires.filter(|_| !facts::is_lasting(line.key()));
        let expires = expires.map(|time| latest.filter(|latest| *latest + TOLERANCE < time).unwrap_or(time));
        expires.is_none_or(|time| now < time).then(|| Line { expires, text: line.text.clone() })
    });
    let with_expiry = |expires: Option<SystemTime>| {
        let known = labels.known.iter().map(|label| Line {
            expires: expires.filter(|_| !facts::is_lasting(label.key())),
            text: label.to_string(),
        });
        known.chain(kept.clone()).sorted_by_key(|line| line.expires).collect_vec()
    };
    let is_fresh =
        |time: &SystemTime| expiry.is_some_and(|expiry| now + expiry / 2 < *time && *time <= now + expiry);
    let renewed = expiry.map(|expiry| now + expiry);
    let current = stored.iter().filter_map(|line| line.expires).max().filter(is_fresh).or(renewed);
    (with_expiry(current) != stored).then(|| with_expiry(renewed))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::labels::Label;

    const STORED: &str = "nvidia.com/gpu.count=8\n# +expiry-time=1970-01-01T01:05:00Z\na.b/x=1\na.b/y=1\n";

    /// Returns the next file for a reading at this second, of `x` and `y` as given, with `?` for an unknown one.
    fn after(stored: &str, reading: &str, expiry: u64, second: u64, age: u64) -> Option<String> {
        let values = ["x", "y"].into_iter().zip(reading.split(' '));
        let (unknown, known): (Vec<_>, Vec<_>) = values.partition(|(_, value)| *value == "?");
        let known = known.iter().map(|(name, value)| Label::try_new("a.b", name, value).unwrap());
        let unknown = unknown.iter().map(|(name, _)| format!("a.b/{name}")).chain(["nvidia.com/".into()]);
        let labels = Labels::new(known.collect(), unknown.collect());
        let expiry = (expiry > 0).then(|| Duration::from_secs(expiry));
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        next(&parse(stored), &labels, expiry, now, |_| Duration::from_secs(age)).map(|lines| render(&lines))
    }

    #[test]
    fn a_file_is_due_on_change_at_half_its_expiry_and_when_the_setting_changes() {
        assert_eq!(after(STORED, "1 1", 300, 3749, 0), None);
        assert_eq!(after(STORED, "1 1", 300, 3750, 0), Some(STORED.replace("05:00", "07:30")));
        assert_eq!(after(STORED, "2 1", 300, 3600, 0), Some(STORED.replace("x=1", "x=2")));
        assert_eq!(after(STORED, "1 1", 60, 3600, 0), Some(STORED.replace("05:00", "01:00")));
        assert_eq!(after(STORED, "1 1", 0, 3600, 0).unwrap(), "a.b/x=1\na.b/y=1\nnvidia.com/gpu.count=8\n");
    }

    #[test]
    fn an_unknown_label_keeps_its_own_expiry_and_the_hardwares_outlast_it() {
        assert_eq!(after(STORED, "? ?", 300, 3899, 299), None);
        assert_eq!(after(STORED, "? ?", 300, 3900, 300).unwrap(), "nvidia.com/gpu.count=8\n");
        let renewed = after(STORED, "1 ?", 300, 3800, 200).unwrap();
        assert_eq!(
            renewed,
            STORED.replace("a.b/x=1\n", "") + "# +expiry-time=1970-01-01T01:08:20Z\na.b/x=1\n"
        );
        assert_eq!(after(&renewed, "1 ?", 300, 3810, 210), None);
    }

    #[test]
    fn a_clock_that_is_set_back_prolongs_no_label() {
        assert_eq!(after(STORED, "? ?", 300, 100, 100), Some(STORED.replace("01:05", "00:05")));
        assert_eq!(after(STORED, "? ?", 300, 300, 300).unwrap(), "nvidia.com/gpu.count=8\n");
    }

    #[test]
    fn a_file_that_starts_with_its_expiry_keeps_the_hardwares_labels_too() {
        let old =
            "# +expiry-time=1970-01-01T01:05:00Z\r\na.b/x=1\r\n\r\na.b/y=1\r\nnvidia.com/gpu.count=8\r\n";
        assert_eq!(after(old, "? ?", 300, 3700, 0).unwrap(), STORED);
    }
}
