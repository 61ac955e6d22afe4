//! Looks after the prepared claims between the kubelet's calls.
//!
//! The kubelet does not prepare a claim again for a container that restarts. So a spec that goes missing is written
//! again, and one whose link in /dev has moved follows it, as the runtime does for a device plugin's containers.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use itertools::Itertools;
use linkmap::host::Host;
use linkmap_daemon::log::{RetryLog, WarningLog};
use linkmap_k8s::resource_claim::ResourceClaim;
use tokio::{sync::watch, time::sleep};

use super::{
    offer::OfferInputs,
    prepared::{LockedClaims, PreparedClaim, PreparedClaims},
};
use crate::{inventory::holders::Holder, pods::Pods};

const POLL: Duration = Duration::from_secs(1);
/// The kubelet looks for the claims of vanished pods once a minute.
const OVERDUE: Duration = Duration::from_secs(180);

/// Keeps the specs right, and takes in what another driver changes.
pub async fn run(
    claims: &Arc<PreparedClaims>,
    inputs: OfferInputs,
    pods: watch::Receiver<Arc<Pods>>,
) -> Infallible {
    let (mut retry_log, mut overdue) = (RetryLog::default(), Overdue::default());
    loop {
        let (files, host, containers) =
            (claims.watch_files(), claims.host.clone(), inputs.container_holders.clone());
        let mend = move |claims: &LockedClaims| {
            let containers = containers.borrow().clone();
            claims.all().iter().try_for_each(|claim| {
                match with_moved_links(claim, &claims.all(), &containers, &host) {
                    Some(moved) => claims.save(&moved),
                    None => claims.write_spec(claim),
                }
            })
        };
        let mended = claims.change(mend).await;
        match &mended {
            Ok(()) => retry_log.recover("recovered: the prepared claims are stored again"),
            Err(error) => retry_log.fail(format!("{error:#}; will retry")),
        }
        loop {
            sleep(POLL).await;
            let (all, containers) = (claims.all(), inputs.container_holders.borrow().clone());
            let live = inputs.allocated.borrow().clone().filter(|_| pods.borrow().is_synced());
            overdue.warn(claims, live.as_deref());
            let has_moved = |claim| with_moved_links(claim, &all, &containers, &claims.host).is_some();
            if mended.is_err() || files.changed() || all.iter().any(has_moved) {
                break;
            }
        }
    }
}

/// Takes in what another driver changes, and changes nothing itself.
pub async fn follow(claims: &Arc<PreparedClaims>) -> Infallible {
    let mut retry_log = RetryLog::default();
    loop {
        let (files, read) = (claims.watch_files(), claims.read_again().await);
        if let Err(error) = &read {
            retry_log.fail(format!("{error:#}; will retry"));
        }
        sleep(POLL).await;
        while read.is_ok() && !files.changed() {
            sleep(POLL).await;
        }
    }
}

/// Returns the claim with the nodes that its paths lead to now, if any has changed to one that nobody else holds.
fn with_moved_links(
    claim: &PreparedClaim,
    all: &[PreparedClaim],
    containers: &[Holder],
    host: &Host,
) -> Option<PreparedClaim> {
    let others =
        all.iter().filter(|other| other.claim.uid != claim.claim.uid).flat_map(|other| other.held.values());
    let others = others.chain(containers.iter().filter(|holder| holder.state.may_be_alive()));
    let mut moved = None::<PreparedClaim>;
    for (name, holder) in &claim.held {
        // Only /dev is sure to answer at once.
        let nodes = holder
            .paths
            .iter()
            .filter(|path| path.starts_with("/dev/"))
            .filter_map(|path| host.device_node(path));
        for node in nodes.filter(|node| claim.spec.is_outdated_by(node)) {
            // The other shares of its own device follow the same link.
            let is_another =
                |other: &&Holder| (&other.resource, &other.device) != (&holder.resource, &holder.device);
            if !others.clone().filter(is_another).any(|other| other.node_ids.contains(&node.number)) {
                let moved = moved.get_or_insert_with(|| claim.clone());
                moved.spec.follow(&node);
                moved.held.get_mut(name)?.node_ids.extend(node.ids().cloned());
            }
        }
    }
    moved
}

/// Holds since when each prepared claim has had no pod.
#[derive(Default)]
struct Overdue {
    since: HashMap<String, Instant>,
    log: WarningLog,
}

impl Overdue {
    /// Warns of each claim that the kubelet should long have had unprepared. Its container may be stuck with the
    /// devices open, so only a person can free them.
    fn warn(&mut self, claims: &PreparedClaims, live: Option<&Vec<ResourceClaim>>) {
        let (all, Some(live)) = (claims.all(), live) else { return self.since.clear() };
        let unused = all
            .iter()
            .filter(|own| !live.iter().any(|claim| own.may_be(claim)))
            .map(|own| &own.claim)
            .collect_vec();
        self.since.retain(|uid, _| unused.iter().any(|claim| claim.uid == *uid));
        let overdue = unused.iter().filter(|claim| {
            self.since.entry(claim.uid.clone()).or_insert_with(Instant::now).elapsed() > OVERDUE
        });
        self.log.set(overdue.map(|claim| {
            format!(
                "the claim {} has no pod, and the kubelet has not had it unprepared, so its devices stay held. \
                 If none of its containers is left, remove {}",
                claim.key,
                claims.record_path(&claim.uid).display()
            )
        }));
    }
}
