//! KubeShare's line protocol, between the manager and each node.

use std::{fmt, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures::StreamExt;
use itertools::Itertools;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    time::timeout,
};
use tokio_util::codec::{FramedRead, LinesCodec};

pub const HELLO: &str = "hostname:";
pub const HEARTBEAT: &str = "heartbeat!";
pub const HEARTBEAT_PERIOD: Duration = Duration::from_secs(15);
pub const STALE_AFTER: Duration = Duration::from_secs(60);
/// Gemini reads a pod's namespace and name into a 64-byte buffer, unchecked.
pub const MAX_POD_KEY: usize = 63;
const MAX_CARDS: usize = 256;
const MAX_LINE: usize = 128 << 10;
const WRITE_DEADLINE: Duration = Duration::from_secs(10);

/// Whether `text` can be a field of a line, and the name of a file.
pub fn is_card_id(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    (1..=128).contains(&text.len()) && !text.starts_with('.') && text.chars().all(is_plain)
}

/// A node's cards with their MiB. Sorted, it is also the annotation `kubeshare/gpu_info`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Devices(pub std::collections::BTreeMap<String, u64>);

impl Devices {
    pub fn parse(line: &str) -> Result<Self> {
        let entry = |entry: &str| {
            let (card, mib) = entry.split_once(':').filter(|(card, _)| is_card_id(card))?;
            Some((card.to_owned(), mib.parse().ok()?))
        };
        let cards: Option<_> = line.split_terminator(',').map(entry).collect();
        let devices = Self(cards.context("the device list is not UUID:MiB, repeated")?);
        ensure!(devices.0.len() <= MAX_CARDS, "the device list is over the limit of {MAX_CARDS}");
        Ok(devices)
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|(card, mib)| write!(f, "{card}:{mib},"))
    }
}

/// Every pod on one card.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub card: String,
    pub quotas: Vec<Quota>,
}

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

impl Table {
    pub fn parse(line: &str) -> Option<Self> {
        let (card, shares, ports) = line.split(':').collect_tuple()?;
        let ports: Vec<_> =
            ports.split_terminator(',').map(|entry| entry.split_once(' ')).collect::<Option<_>>()?;
        let fraction = |text: &str| text.parse().ok().filter(|value| (0.0..=1.0).contains(value));
        let quota = |entry: &str| {
            let (pod, request, limit, bytes) = entry.split(' ').collect_tuple()?;
            let port = ports.iter().find(|(owner, _)| *owner == pod)?.1.parse().ok()?;
            let is_safe =
                (1..=MAX_POD_KEY).contains(&pod.len()) && pod.bytes().all(|byte| byte.is_ascii_graphic());
            let (request, limit, bytes) = (fraction(request)?, fraction(limit)?, bytes.parse().ok()?);
            is_safe.then(|| Quota { pod: pod.to_owned(), request, limit, bytes, port })
        };
        Some(Self {
            card: card.to_owned(),
            quotas: shares.split_terminator(',').map(quota).collect::<Option<_>>()?,
        })
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let list = |entry: fn(&Quota) -> String| self.quotas.iter().map(|quota| entry(quota) + ",").join("");
        write!(f, "{}:{}:{}", self.card, list(Quota::share_entry), list(Quota::port_entry))
    }
}

/// Lines of bounded length. `next` may be cancelled without losing any.
pub struct Lines<R>(FramedRead<R, LinesCodec>);

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(reader: R) -> Self {
        Self(FramedRead::new(reader, LinesCodec::new_with_max_length(MAX_LINE)))
    }

    pub async fn next(&mut self) -> Result<String> {
        self.0.next().await.context("the connection was closed")?.map_err(|error| anyhow!("{error}"))
    }
}

pub async fn send(writer: &mut (impl AsyncWrite + Unpin), line: impl fmt::Display) -> Result<()> {
    let line = format!("{line}\n");
    Ok(timeout(WRITE_DEADLINE, writer.write_all(line.as_bytes()))
        .await
        .context("the peer does not read")??)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_survive_a_round_trip() {
        for line in
            ["GPU-a::", "GPU-a:ns/p 0.500000 1.000000 1024,ns/q 0.000000 0.250000 1,:ns/p 50051,ns/q 50052,"]
        {
            assert_eq!(Table::parse(line).unwrap().to_string(), line);
        }
        assert_eq!(Devices::parse("b:2,a:1,").unwrap().to_string(), "a:1,b:2,");
    }

    #[test]
    fn what_could_harm_a_node_is_refused() {
        let long = "p".repeat(64);
        for line in [
            "a:",
            "a:::",
            "a:p 1 1 1,:",
            "a:p NaN 1 1,:p 1,",
            "a:p 0 2 1,:p 1,",
            &format!("a:{long} 0 1 1,:{long} 1,"),
        ] {
            assert_eq!(Table::parse(line), None, "{line}");
        }
        for line in ["a", "a:,", ":1,", "../a:1,", "a:1:2,", "a b:1,", ",,"] {
            assert!(Devices::parse(line).is_err(), "{line}");
        }
    }
}
