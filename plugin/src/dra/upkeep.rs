//! Looks after the prepared claims between the kubelet's calls, and notices when no claim could be prepared.
//!
//! The kubelet prepares a claim neither for a container that restarts nor for a further pod. So each spec is written
//! again when it goes missing, when its nodes move, and when other containers come to use it.

use std::{convert::Infallible, path::Path, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use linkmap::host::next_poll;
use linkmap::{host::PathWatch, state::Locked};
use linkmap_daemon::{log::WarningLog, retry::Retry};
use tokio::{sync::watch, task::spawn_blocking, time::Instant};

use super::{containers, nodes::CurrentNodes, service::Service, specs::check_uid};
use crate::holders::PreparedClaim;

const POLL: Duration = Duration::from_secs(1);
/// A container that has lost its device restarts within a second, and the spec must be right by then.
const LINK_POLL: Duration = Duration::from_millis(100);

/// What one round has found.
#[derive(Default)]
struct Round {
    /// Lists the UIDs of the claims.
    uids: Vec<String>,
    /// Watches all that the specs depend on.
    paths: PathWatch,
    has_links: bool,
    unserved: Vec<String>,
    errors: Vec<String>,
}

/// Keeps the specs right, and removes the claims from before the boot. `unwritable` says why no claim can be stored.
pub async fn run(service: &Service, unwritable: &watch::Sender<Option<String>>) -> Infallible {
    let Service { holders, specs, .. } = service;
    let mut retry = Retry::default();
    let mut log = WarningLog::default();
    let mut snapshots = holders.subscribe();
    let mut known = Vec::new();
    loop {
        snapshots.mark_unchanged();
        let mending = spawn_blocking({
            let service = service.clone();
            let known = known.clone();
            move || mend(&service, &known)
        });
        let failed =
            |error| Round { uids: known.clone(), errors: vec![format!("{error}")], ..Round::default() };
        let round = mending.await.unwrap_or_else(failed);
        round.errors.iter().for_each(|error| retry.failed(format!("{error}; will retry")));
        if round.errors.is_empty() {
            retry.succeeded("recovered: the prepared claims are stored again");
        }
        log.set(round.unserved.iter().map(|cause| format!("{cause}. Until then, it cannot start")));
        known = round.uids;

        let changed = async {
            loop {
                let cause = specs.check_writable(&holders.claims).err().map(|error| format!("{error:#}"));
                unwritable.send_if_modified(|old| std::mem::replace(old, cause.clone()) != cause);
                let checked = Instant::now();
                while checked.elapsed() < POLL {
                    next_poll(if round.has_links { LINK_POLL } else { POLL }).await;
                    if round.paths.changed() {
                        return;
                    }
                }
                if !round.errors.is_empty() {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            () = changed => {}
            _ = snapshots.changed() => {}
        }
    }
}

/// Mends each claim, and goes on after a failure. Those that were `known` and have been released lose their specs.
fn mend(service: &Service, known: &[String]) -> Round {
    let Service { holders, specs, .. } = service;
    let mut claims = holders.claims.lock();
    let mut round = Round { paths: PathWatch::of(&specs.directory), ..Round::default() };
    let mut results: Vec<Result<()>> = Vec::new();
    let stored = claims.contents();
    let released = known.iter().filter(|uid| !stored.records.contains_key(*uid));
    for uid in stored.outdated.iter().chain(released).filter(|uid| check_uid(uid).is_ok()) {
        results.push(specs.remove(&mut claims, uid));
    }
    restore_lost_records(service, &mut claims);

    let now = holders.now();
    let mut all =
        now.claims().filter(|prepared| check_uid(&prepared.claim.uid).is_ok()).cloned().collect_vec();
    let knows_containers = now.pods().is_synced() && now.inventory().is_complete;
    for prepared in all.iter_mut().filter(|_| knows_containers) {
        // A claim whose device has gone keeps its spec.
        let fitted = containers::fit(&prepared.claim.uid, &now, &holders.host).unwrap_or_default();
        round.unserved.extend(fitted.unserved);
        if let Some(new) = fitted.claims.into_iter().find(|new| new.claim.uid == prepared.claim.uid) {
            *prepared = new;
        }
    }
    let paths =
        all.iter().flat_map(|prepared| prepared.spec.node_paths()).filter(|path| path.starts_with("/dev/"));
    for directory in paths.filter_map(|path| Path::new(path).parent()?.to_str()).unique() {
        round.paths.add(holders.host.resolve(directory));
    }
    let nodes = (!all.is_empty()).then(|| CurrentNodes::read(&now, &holders.host));
    for prepared in &mut all {
        nodes.iter().for_each(|nodes| nodes.update(prepared));
        round.has_links |= prepared.spec.has_indirect_nodes();
        results.push(specs.save(&mut claims, prepared));
    }
    round.uids = claims.contents().records.keys().cloned().collect();
    round.errors = results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    round
}

/// Prepares again each claim that has a spec and no record, as when that was deleted while no plugin ran.
fn restore_lost_records(service: &Service, claims: &mut Locked<PreparedClaim>) {
    let allocated = service.holders.now().allocated.clone().unwrap_or_default();
    for claim in allocated.iter() {
        let is_lost =
            !claims.contents().records.contains_key(&claim.uid) && service.specs.has_spec(&claim.uid);
        if is_lost && service.try_prepare(claims, claim).is_ok() {
            tracing::warn!("the record of the claim {} was missing, and has been made again", claim.key);
        }
    }
}
