//! Follows what becomes of the victims that the manager has named.
//!
//! The scheduler evicts them and nominates their pod in the background, while it goes on to the next pod. An
//! answer for that one must wait until the watch shows all this, or both could be given the same room.
//!
//! The scheduler also keeps a nomination when the manager names no victims any more. That would keep other
//! pods off the node, so the manager clears it.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    time::Duration,
};

use linkmap_daemon::retry::Retry;
use linkmap_k8s::{api::Api, client::ApiError, pod::Pod};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout_at};

use crate::{ledger::Ledger, pod_request::PodRequest, preempt::Victims, state::State};

/// The scheduler is given this long to act on an answer.
const ACTION_DEADLINE: Duration = Duration::from_secs(2);
/// A nomination is checked this long after the scheduler has tried its pod.
const CHECK_AFTER: Duration = Duration::from_secs(3);
const PERIOD: Duration = Duration::from_secs(1);

/// Holds the latest answers, and the pods whose nominations are to be checked.
#[derive(Default)]
pub struct Nominations {
    /// Maps a pod's UID to the victims that were named for it on each node, and to when.
    answers: HashMap<String, (BTreeMap<String, Victims>, Instant)>,
    /// Maps a pod's UID to the time of its check.
    checks: HashMap<String, Instant>,
}

impl Nominations {
    /// Notes that the scheduler is trying to place a pod.
    pub fn note_attempt(&mut self, pod: &Pod) {
        if pod.nominated_node.is_some() {
            self.checks.entry(pod.uid.clone()).or_insert(Instant::now() + CHECK_AFTER);
        }
    }

    pub fn note_answer(&mut self, pod: &Pod, victims: &BTreeMap<String, Victims>) {
        self.note_attempt(pod);
        if !victims.is_empty() {
            self.answers.insert(pod.uid.clone(), (victims.clone(), Instant::now()));
        }
    }

    /// Returns the pods whose check is due. One for which the scheduler may still be evicting has to wait.
    fn take_due(&mut self, now: Instant) -> Vec<String> {
        self.answers.retain(|_, (_, time)| now - *time < CHECK_AFTER);
        let due = self.checks.extract_if(|uid, time| *time <= now && !self.answers.contains_key(uid));
        due.map(|(uid, _)| uid).collect()
    }
}

/// Says whether the watch has shown all that the scheduler does with these victims for the pod.
fn is_carried_out(ledger: &Ledger, uid: &str, victims: &BTreeMap<String, Victims>) -> bool {
    let is_ending = |uid: &String| ledger.pod(uid).is_none_or(|pod| pod.is_terminating);
    let has_cleared =
        |node: &String| victims.get(node).is_some_and(|victims| victims.uids.iter().all(is_ending));
    ledger
        .pod(uid)
        .is_none_or(|pod| pod.node.is_some() || pod.nominated_node.as_ref().is_some_and(has_cleared))
}

/// Waits until the ledger shows the earlier preemptions that can bear on this pod's victims.
pub async fn wait_for_earlier_preemptions(state: &State, pod: &Pod, proposed: &BTreeMap<String, Victims>) {
    let bears_on_it = |uid: &String, victims: &BTreeMap<String, Victims>| match *uid == pod.uid {
        true => pod.nominated_node.is_some(),
        false => victims.keys().any(|node| proposed.contains_key(node)),
    };
    let is_pending = |ledger: &Ledger| {
        let nominations = state.nominations();
        let earlier = nominations.answers.iter().filter(|(uid, (victims, time))| {
            time.elapsed() < ACTION_DEADLINE
                && bears_on_it(uid, victims)
                && !is_carried_out(ledger, uid, victims)
        });
        earlier.map(|(_, (_, time))| *time + ACTION_DEADLINE).max()
    };
    let deadline = is_pending(&state.ledger.borrow());
    if let Some(deadline) = deadline {
        let _ =
            timeout_at(deadline, state.ledger.subscribe().wait_for(|ledger| is_pending(ledger).is_none()))
                .await;
    }
}

/// Clears the nomination of each pod that the scheduler has tried, and that will not fit on its node.
pub async fn clear_stale(state: &State) -> Infallible {
    let mut retry = Retry::default();
    loop {
        sleep(PERIOD).await;
        let due = state.nominations().take_due(Instant::now());
        for pod in due.iter().filter_map(|uid| with_stale_nomination(state, uid)) {
            let patch =
                json!({"metadata": {"resourceVersion": pod.version}, "status": {"nominatedNodeName": null}});
            match Api::pods_in(&state.client, &pod.namespace).patch_status(&pod.name, patch).await {
                Ok(()) => tracing::info!("{} is no longer nominated, since its room has gone", pod.key()),
                Err(error) if ApiError::code_of(&error) == Some(ApiError::CONFLICT) => {
                    state.nominations().note_attempt(&pod)
                }
                Err(error) => retry.failed_with(
                    &format!("{:?}", ApiError::code_of(&error)),
                    &format!("cannot clear the nomination of {}, whose room has gone: {error:#}", pod.key()),
                ),
            }
        }
    }
}

fn with_stale_nomination(state: &State, uid: &str) -> Option<Pod> {
    let ledger = state.ledger.borrow();
    let pod = ledger.pod(uid).filter(|pod| ledger.is_synced() && pod.node.is_none())?;
    let request = PodRequest::of(pod).ok()?;
    let demands = state.clients().demands(&ledger, pod.nominated_node.as_deref()?, &request);
    // A node that takes no pods for now, as while its annotation is on its way, may still have the room.
    let demands = demands.ok()?;
    let fits = demands.node?.has_totals_for(pod) && state.placer().fits_soon(&ledger, &demands);
    (!fits).then(|| Pod::clone(pod))
}
