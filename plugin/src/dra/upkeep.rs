//! Looks after the prepared claims between the kubelet's calls.
//!
//! The kubelet does not prepare a claim again for a container that restarts. So a spec that goes missing is written
//! again, and one whose link in /dev has moved follows it, as the runtime does for a device plugin's containers.

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::Result;
use linkmap::host::{Host, PathWatch};
use linkmap_daemon::retry::Retry;
use tokio::{task::spawn_blocking, time::sleep};

use super::specs::{SpecDir, check_uid};
use crate::holders::{Holder, Holders, Owner, PreparedClaim, Snapshot};

const POLL: Duration = Duration::from_secs(1);

/// Keeps the specs right, and removes the claims from before the boot.
pub async fn run(holders: &Arc<Holders>, specs: &SpecDir) -> Infallible {
    let mut retry = Retry::default();
    let mut claims = holders.claims.subscribe();
    let mut known = Vec::new();
    loop {
        let directory = PathWatch::of(&specs.0);
        let mending = spawn_blocking({
            let holders = holders.clone();
            let specs = specs.clone();
            let known = known.clone();
            move || mend(&holders, &specs, &known)
        });
        let mended = mending.await.map_err(Into::into).flatten().map(|uids| known = uids);
        match &mended {
            Ok(()) => retry.succeeded("recovered: the prepared claims are stored again"),
            Err(error) => retry.failed(format!("{error:#}; will retry")),
        }
        loop {
            sleep(POLL).await;
            let now = holders.now();
            let has_moved = now.claims().any(|claim| with_moved_links(claim, &now, &holders.host).is_some());
            if mended.is_err() || directory.changed() || claims.borrow_and_update().has_changed() || has_moved
            {
                break;
            }
        }
    }
}

/// Returns the UIDs of the claims. Those that were `known` and have since been released lose their specs.
fn mend(holders: &Holders, specs: &SpecDir, known: &[String]) -> Result<Vec<String>> {
    let mut claims = holders.claims.lock();
    let stored = claims.contents();
    let released = known.iter().filter(|uid| !stored.records.contains_key(*uid));
    for uid in stored.outdated.iter().chain(released).filter(|uid| check_uid(uid).is_ok()) {
        specs.remove(&mut claims, uid)?;
    }
    for claim in holders.now().claims().filter(|prepared| check_uid(&prepared.claim.uid).is_ok()) {
        let moved = with_moved_links(claim, &holders.now(), &holders.host);
        specs.save(&mut claims, moved.as_ref().unwrap_or(claim))?;
    }
    Ok(stored.records.keys().cloned().collect())
}

/// Returns the claim with the nodes that its paths lead to now, if any has changed to one that nobody else holds.
fn with_moved_links(claim: &PreparedClaim, now: &Snapshot, host: &Host) -> Option<PreparedClaim> {
    let is_other = |owner: &Owner| !matches!(owner, Owner::Claim { uid, .. } if *uid == claim.claim.uid);
    let others =
        now.holders.iter().filter(|holder| is_other(&holder.owner) && holder.owner.state().may_be_alive());
    let mut moved = None::<PreparedClaim>;
    for (name, holder) in &claim.held {
        for node in holder.nodes_now(host).into_iter().filter(|node| claim.spec.is_outdated_by(node)) {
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
