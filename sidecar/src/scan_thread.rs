//! Runs a source's scanner on a thread of its own, in case its driver hangs.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::{
    config::Keys,
    history::Histories,
    host::{Host, PathWatch},
    input::failure::{Cause, Failure},
    labels::{Label, facts},
    model::SourceInfo,
    source::{DriverOutage, Rule, Scan},
};
use serde_json::json;
use tokio::{sync::oneshot, time::timeout};

use crate::{
    args::{Input, Scope},
    reading::Reading,
};

/// Between scans, events are taken in this often, so that a restart does not lose them.
const HEALTH_POLL: Duration = Duration::from_secs(1);

/// Owns the thread, which scans once for each request.
pub struct ScanThread {
    requests: mpsc::SyncSender<(Scope, oneshot::Sender<Result<Reading, Failure>>)>,
    deadline: Duration,
}

impl ScanThread {
    pub fn start(source: &'static SourceInfo, input: &Input, histories: Histories) -> Result<Self> {
        let host = Host::new(&input.root)?;
        // These flags mean what the keys of the same names do in the plugin's config.
        let mut keys = Keys::from([
            ("library", serde_json::to_value(&input.library)?),
            ("partitions", json!(input.partitions.as_deref().map(str::to_lowercase))),
            ("rdma", json!(input.rdma)),
            ("ignore-xids", json!(input.ignore_xids)),
            ("recover-after-seconds", json!(input.recover_after_seconds.as_secs())),
            ("fabric-check", json!(input.fabric_check)),
        ]);
        let rule = Rule::of_source(source, &mut keys);
        ensure!(keys.errors.is_empty(), "{}", keys.errors.join("; "));
        let mut rule = rule.context("the source has no default settings")?;

        let (requests, received) = mpsc::sync_channel::<(_, oneshot::Sender<_>)>(1);
        let work = move || {
            let mut scanner = rule.scanner(&histories);
            loop {
                match received.recv_timeout(HEALTH_POLL) {
                    Ok((Scope { cards, has_vendor_labels }, reply)) => {
                        rule.common.cards = cards;
                        let scan = scanner.scan(&host, &rule.common, &mut PathWatch::default());
                        let _ = reply.send(reading_of(scan, source.name, has_vendor_labels));
                    }
                    Err(RecvTimeoutError::Timeout) => _ = scanner.health_changed(),
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        };
        thread::Builder::new().spawn(work).context("cannot start a thread")?;
        Ok(Self { requests, deadline: input.driver_timeout })
    }

    pub async fn read(&self, scope: Scope) -> Result<Reading, Failure> {
        let (reply, answer) = oneshot::channel();
        // If an earlier request still waits, the driver hangs, and this one fails at once.
        let _ = self.requests.try_send((scope, reply));
        match timeout(self.deadline, answer).await {
            Ok(Ok(reading)) => reading,
            _ => Err(Cause::Timeout.because(format!("no answer within {} s", self.deadline.as_secs()))),
        }
    }
}

/// Makes the reading of a scan, with the labels that the source has worked out itself.
fn reading_of(scan: Result<Scan>, source: &str, has_vendor_labels: bool) -> Result<Reading, Failure> {
    let scan = scan.map_err(|error| Cause::Driver.because(error))?;
    // The plugin must withdraw such cards. To the labels, a driver that does not answer is a bad reading.
    if let Some(DriverOutage { cause, needs_restart, .. }) = scan.outage {
        return Err(Failure { needs_restart, ..Cause::Driver.because(cause) });
    }
    if let Some(right) = scan.missing_right {
        return Err(Cause::Driver.because(right));
    }
    let facts = scan.facts.iter().map(|(name, value)| facts::label(source, name, value));
    let vendors = scan.vendor_labels.iter().filter(|_| has_vendor_labels).map(|(key, value)| {
        let (namespace, name) = key.split_once('/').unwrap_or_default();
        Label::try_new(namespace, name, value)
    });
    let (other_labels, invalid): (_, Vec<_>) = facts.chain(vendors).partition_result();
    let topology = scan.topology();
    let unknown = facts::unknown_keys(source, &topology, scan.possible_links.as_deref());
    let mut unknown_labels = unknown.map_err(|error| Cause::Driver.because(error))?;
    let is_wanted = |start: &String| has_vendor_labels || start.starts_with(facts::NAMESPACE);
    unknown_labels.extend(scan.unknown_labels.into_iter().filter(is_wanted));
    let mut warnings = scan.warnings;
    if scan.possible_links.is_some() {
        warnings.push("some links are unknown, so the labels that depend on them are not renewed".into());
    }
    warnings.extend(invalid.iter().map(|error| format!("{error}, so that label is left out")));
    Ok(Reading { topology, other_labels, unknown_labels, warnings, ..Reading::default() })
}
