//! Reads and writes KubeShare's line protocol, between the manager and each node.
//!
//! It runs over TCP, and a line without its newline is dropped. The node sends:
//!
//! - first `hostname:<pod>`. The plugin takes that from POD_NAME, and the pod must have the connection's source
//!   address;
//! - then `<card>:<MiB>,` for each card that takes time shares;
//! - then a heartbeat now and then. While they fail, the node gets no new time shares.
//!
//! On connecting and on each change, the manager sends one card's table as `<card>:<pod> <request> <limit>
//! <bytes>,...:<pod> <port>,...`. A node may have several clients, and each gets the tables of the cards that it
//! listed.

use std::{fmt, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures::StreamExt;
use itertools::Itertools;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    time::timeout,
};
use tokio_util::{
    bytes::BytesMut,
    codec::{Decoder, FramedRead, LinesCodec},
};

/// The manager lists a connected node's cards in this annotation of the Node.
pub const GPU_INFO: &str = "kubeshare/gpu_info";
pub const HELLO: &str = "hostname:";
pub const HEARTBEAT: &str = "heartbeat!";
pub const HEARTBEAT_PERIOD: Duration = Duration::from_secs(15);
pub const STALE_AFTER: Duration = Duration::from_secs(60);
/// Gemini copies a pod's `namespace/name`, unchecked, into an 80-byte message with 33 bytes of other fields.
pub const MAX_POD_KEY: usize = 47;
const MAX_CARDS: usize = 256;
const MAX_LINE: usize = 128 << 10;
const WRITE_DEADLINE: Duration = Duration::from_secs(10);

/// Says whether `text` can be a field of a line, and the name of a file.
pub fn is_card_id(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    (1..=128).contains(&text.len()) && !text.starts_with('.') && text.chars().all(is_plain)
}

/// Lists a node's cards with their MiB. Sorted, it is also the annotation `kubeshare/gpu_info`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CardList(pub std::collections::BTreeMap<String, u64>);

impl CardList {
    pub fn parse(line: &str) -> Result<Self> {
        let entry = |entry: &str| {
            let (card, mib) = entry.split_once(':').filter(|(card, _)| is_card_id(card))?;
            Some((card.to_owned(), mib.parse().ok()?))
        };
        let cards: Option<_> = line.split(',').filter(|entry| !entry.is_empty()).map(entry).collect();
        let devices = Self(cards.context("the device list is not UUID:MiB, repeated")?);
        ensure!(devices.0.len() <= MAX_CARDS, "the device list is over the limit of {MAX_CARDS}");
        Ok(devices)
    }
}

impl fmt::Display for CardList {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|(card, mib)| write!(f, "{card}:{mib},"))
    }
}

/// Lists the time share of every pod on one card.
#[derive(Clone, Debug, PartialEq)]
pub struct QuotaTable {
    pub card: String,
    pub quotas: Vec<Quota>,
}

/// One pod's time share: its parts of a card's time, its memory, and its port.
#[derive(Clone, Debug, PartialEq)]
pub struct Quota {
    pub pod: String,
    pub request: f64,
    pub limit: f64,
    pub bytes: u64,
    pub port: u16,
}

impl Quota {
    pub fn share_entry(&self) -> String {
        format!("{} {:.6} {:.6} {}", self.pod, self.request, self.limit, self.bytes)
    }

    pub fn port_entry(&self) -> String {
        format!("{} {}", self.pod, self.port)
    }
}

impl QuotaTable {
    /// Reads a line, and refuses a table that Gemini could not keep to.
    pub fn parse(line: &str) -> Result<Self> {
        let table = Self::parse_fields(line).context("it is not a table")?;
        let quotas = || table.quotas.iter();
        let millionths: f64 = quotas().map(|quota| (quota.request * 1e6).round()).sum();
        ensure!(millionths <= 1e6, "its requests sum to more than 1");
        ensure!(quotas().all(|quota| quota.request <= quota.limit), "a request is above its limit");
        let names_fit = quotas().all(|quota| quota.pod.len() <= MAX_POD_KEY);
        ensure!(names_fit, "Gemini takes at most {MAX_POD_KEY} bytes for a name");
        ensure!(quotas().all(|quota| quota.port != 0), "it has the port 0");
        ensure!(quotas().map(|quota| quota.port).all_unique(), "it has a pod or a port twice");
        Ok(table)
    }

    fn parse_fields(line: &str) -> Option<Self> {
        let (card, shares, ports) = line.split(':').collect_tuple()?;
        let ports: Vec<_> =
            ports.split_terminator(',').map(|entry| entry.split_once(' ')).collect::<Option<_>>()?;
        let fraction = |text: &str| text.parse().ok().filter(|value| (0.0..=1.0).contains(value));
        let quota = |entry: &str| {
            let (pod, request, limit, bytes) = entry.split(' ').collect_tuple()?;
            let port = ports.iter().find(|(owner, _)| *owner == pod)?.1.parse().ok()?;
            let is_plain = !pod.is_empty() && pod.bytes().all(|byte| byte.is_ascii_graphic());
            let (request, limit) = (fraction(request)?, fraction(limit)?);
            let bytes = bytes.parse().ok()?;
            is_plain.then(|| Quota { pod: pod.to_owned(), request, limit, bytes, port })
        };
        let quotas: Vec<_> = shares.split_terminator(',').map(quota).collect::<Option<_>>()?;
        (quotas.len() == ports.len()).then(|| Self { card: card.to_owned(), quotas })
    }
}

impl fmt::Display for QuotaTable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let list = |entry: fn(&Quota) -> String| self.quotas.iter().map(|quota| entry(quota) + ",").join("");
        write!(f, "{}:{}:{}", self.card, list(Quota::share_entry), list(Quota::port_entry))
    }
}

/// Reads lines of bounded length. `next` may be cancelled without losing any.
pub struct LineReader<R>(FramedRead<R, CompleteLinesCodec>);

impl<R: AsyncRead + Unpin> LineReader<R> {
    pub fn new(reader: R) -> Self {
        Self(FramedRead::new(reader, CompleteLinesCodec(LinesCodec::new_with_max_length(MAX_LINE))))
    }

    pub async fn next(&mut self) -> Result<String> {
        self.0.next().await.context("the connection was closed")?
    }
}

/// Drops a last line that lacks its newline. `LinesCodec` would pass it on, though it has been cut.
struct CompleteLinesCodec(LinesCodec);

impl Decoder for CompleteLinesCodec {
    type Item = String;
    type Error = anyhow::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<String>> {
        self.0.decode(buffer).map_err(|error| anyhow!("{error}"))
    }

    fn decode_eof(&mut self, buffer: &mut BytesMut) -> Result<Option<String>> {
        self.decode(buffer)
    }
}

/// Sends one line, within a deadline.
pub async fn send(writer: &mut (impl AsyncWrite + Unpin), line: impl fmt::Display) -> Result<()> {
    let line = format!("{line}\n");
    let written = timeout(WRITE_DEADLINE, writer.write_all(line.as_bytes())).await;
    Ok(written.context("the peer does not read")??)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_survive_a_round_trip() {
        for line in
            ["GPU-a::", "GPU-a:ns/p 0.500000 1.000000 1024,ns/q 0.000000 0.250000 1,:ns/p 50051,ns/q 50052,"]
        {
            assert_eq!(QuotaTable::parse(line).unwrap().to_string(), line);
        }
        assert_eq!(CardList::parse(",b:2,,a:1,").unwrap().to_string(), "a:1,b:2,");
    }

    #[test]
    fn requests_may_sum_to_exactly_1_however_floats_round() {
        let table = QuotaTable::parse("a:p 0.33 1 1,q 0.56 1 1,r 0.11 1 1,:p 1,q 2,r 3,").unwrap();
        assert!(table.quotas.iter().map(|quota| quota.request).sum::<f64>() > 1.0);
    }

    #[tokio::test]
    async fn a_line_that_a_closing_connection_cuts_is_dropped_wherever_the_cut_falls() {
        let text = "one\r\ntwo 500\nthree\n";
        for cut in 0..=text.len() {
            let mut lines = LineReader::new(&text.as_bytes()[..cut]);
            let mut read = Vec::new();
            while let Ok(line) = lines.next().await {
                read.push(line);
            }
            assert_eq!(read, ["one", "two 500", "three"][..text[..cut].matches('\n').count()]);
        }
    }

    #[test]
    fn what_could_harm_a_node_is_refused() {
        for line in [
            "a:",
            "a:::",
            "a:p 1 1 1,:",
            "a:p NaN 1 1,:p 1,",
            "a:p 0 2 1,:p 1,",
            "a:p 0.6 1 1,q 0.400001 1 1,:p 1,q 2,",
            "a:p 0.6 0.5 1,:p 1,",
            "a:p 0 1 1,:p 0,",
            "a:p 0 1 1,q 0 1 1,:p 1,q 1,",
            "a:p 0 1 1,p 0 1 1,:p 1,p 2,",
            "a:p 0 1 1,:p 1,q 2,",
        ] {
            assert!(QuotaTable::parse(line).is_err(), "{line}");
        }
        for line in ["a", "a:,", ":1,", "../a:1,", "a:1:2,", "a b:1,"] {
            assert!(CardList::parse(line).is_err(), "{line}");
        }
    }
}
