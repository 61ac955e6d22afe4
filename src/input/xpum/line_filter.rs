//! Keeps the few lines that matter from a body as it streams by.

use std::sync::{Arc, LazyLock};

use memchr::{memchr_iter, memchr2, memmem::Finder};

use crate::input::failure::{Cause, Failure};

pub const TOPOLOGY: &str = "xpum_topology_link";
pub const PORT_STATUS: &str = "xpum_xelink_port_status";
/// This line is kept because it promises rows that come after the topology's.
pub const PORT_STATUS_TYPE: &str = "# TYPE xpum_xelink_port_status ";

const MAX_BODY: usize = 16 << 20;
/// A real row has about 400 bytes. Parsing one takes twenty times its size.
const MAX_ROW: usize = 64 << 10;
const HEAD: usize = 120;
const BOM: &[u8] = "\u{feff}".as_bytes();

static UNCORRECTABLE: LazyLock<Finder> = LazyLock::new(|| Finder::new("\"uncorrectable\""));

/// Takes a body in chunks, and keeps its topology, port and error rows.
#[derive(Default)]
pub struct LineFilter {
    size: usize,
    head: Vec<u8>,
    unfinished: Vec<u8>,
    /// The rows of the last body, and how many bytes of them this one has repeated.
    last: Arc<[u8]>,
    repeated: usize,
    /// Stays empty until a row differs, so that an unchanged body needs no second copy.
    kept: Vec<u8>,
    has_topology: bool,
    has_xpumanager: bool,
    has_xpumd2: bool,
    has_long_row: bool,
}

impl LineFilter {
    /// Makes a filter for a body that is likely to have the `last` rows again.
    pub fn after(last: Arc<[u8]>) -> Self {
        Self { last, ..Self::default() }
    }

    pub fn check_size(size: u64) -> Result<(), Failure> {
        if size > MAX_BODY as u64 {
            return Err(Cause::TooLarge.because("the body is over the limit of 16 MiB"));
        }
        Ok(())
    }

    pub fn push(&mut self, chunk: &[u8]) -> Result<(), Failure> {
        self.size += chunk.len();
        Self::check_size(self.size as u64)?;
        self.head.extend(chunk.iter().take(HEAD - self.head.len()));

        let mut start = 0;
        for end in memchr_iter(b'\n', chunk) {
            if self.unfinished.is_empty() {
                self.filter_line(&chunk[start..end]);
            } else {
                let mut line = std::mem::take(&mut self.unfinished);
                line.extend_from_slice(&chunk[start..end]);
                self.filter_line(&line);
            }
            start = end + 1;
        }
        self.unfinished.extend_from_slice(&chunk[start..]);
        Ok(())
    }

    /// Returns xpumanager's own error, if the body is one. It comes as a comment, which would parse as a node
    /// without cards.
    pub fn no_data(&self) -> Option<Failure> {
        let head = String::from_utf8_lossy(&self.head);
        let line = head.trim().lines().next().filter(|line| line.starts_with("#nodata"))?;
        Some(Cause::NoData.because(format!("xpumanager says {line:?}; check its xpumd container")))
    }

    pub fn finish(mut self) -> Result<Arc<[u8]>, Failure> {
        // xpumanager sends no final newline, so only the last line's shape can show a cut.
        let last = std::mem::take(&mut self.unfinished);
        self.filter_line(&last);
        if self.has_long_row {
            return Err(Cause::TooLarge.because("a row is over the limit of 64 KiB"));
        }
        if !self.has_topology {
            return Err(self.no_data().unwrap_or_else(|| self.why_no_topology(&last)));
        }
        if !is_whole(&last) {
            return Err(cut());
        }
        Ok(match &self.kept[..] {
            [] if self.repeated == self.last.len() => self.last,
            [] => self.last[..self.repeated].into(),
            kept => kept.into(),
        })
    }

    fn filter_line(&mut self, line: &[u8]) {
        let line = line.strip_prefix(BOM).unwrap_or(line).trim_ascii();
        let name = memchr2(b'{', b' ', line).map_or(line, |end| &line[..end]);
        self.has_topology |= name == TOPOLOGY.as_bytes();
        self.has_xpumanager |= name.starts_with(b"xpum_");
        self.has_xpumd2 |= name.starts_with(b"hw_");
        let is_error_count = name.ends_with(b"_errors_total") && name.starts_with(b"xpum_");
        let wanted = name == TOPOLOGY.as_bytes()
            || name == PORT_STATUS.as_bytes()
            || line.starts_with(PORT_STATUS_TYPE.as_bytes())
            || is_error_count && UNCORRECTABLE.find(line).is_some();
        self.has_long_row |= wanted && line.len() > MAX_ROW;
        if wanted && !self.has_long_row {
            self.keep(line);
        }
    }

    fn keep(&mut self, line: &[u8]) {
        if self.kept.is_empty() {
            let (repeated, rest) = self.last.split_at(self.repeated);
            if rest.strip_prefix(line).is_some_and(|after| after.starts_with(b"\n")) {
                self.repeated += line.len() + 1;
                return;
            }
            self.kept.extend_from_slice(repeated);
        }
        self.kept.extend_from_slice(line);
        self.kept.push(b'\n');
    }

    fn why_no_topology(&self, last: &[u8]) -> Failure {
        let head = self.head.strip_prefix(BOM).unwrap_or(&self.head).trim_ascii();
        if head.is_empty() {
            Cause::Cut.because("the body is empty")
        } else if head.starts_with(b"<") {
            Cause::NotMetrics.because("the body is HTML, not metrics; check the port and the path")
        } else if head.contains(&0) || str::from_utf8(head).is_err_and(|error| error.error_len().is_some()) {
            Cause::NotMetrics.because("the body is binary, not UTF-8 metrics")
        } else if self.has_xpumd2 {
            Cause::NoTopology
                .because("this is xpumd 2, which exports no topology; use xpumanager 1.2.1 to 1.3")
        } else if !self.has_xpumanager && !starts_like_metrics(head) {
            Cause::NotMetrics.because(
                "this is text of no known kind: it is not metrics, a topology file or a matrix of GPUs",
            )
        } else if !is_whole(last) {
            cut()
        } else if !self.has_xpumanager {
            Cause::NoTopology.because("the body has none of xpumanager's metrics; check the port, and that xpumanager sees the cards")
        } else {
            Cause::NoTopology.because(format!(
                "the body has no {TOPOLOGY} rows; xpumanager is older than 1.2.1, or its topology call failed"
            ))
        }
    }
}

fn cut() -> Failure {
    Cause::Cut.because("the body is cut: its last line is not a whole sample")
}

/// Says whether the start of a body may be that of any exporter's metrics, even if it is cut.
fn starts_like_metrics(head: &[u8]) -> bool {
    let line = head.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let is_sample = line.contains(&b'_') && (line.contains(&b'{') || is_whole(line));
    [&b"# HELP "[..], b"# TYPE "].iter().any(|start| head.starts_with(start) || start.starts_with(head))
        || is_sample && !line.starts_with(b"#")
}

fn is_whole(line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(line.trim_ascii());
    let value = if line.contains('{') { line.rsplit_once('}') } else { line.split_once(char::is_whitespace) };
    let value = value.and_then(|(_, rest)| rest.split_whitespace().next());
    line.is_empty() || line.starts_with('#') || value.is_some_and(|value| value.parse::<f64>().is_ok())
}
