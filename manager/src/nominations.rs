//! Follows what becomes of the victims that the manager has named.
//!
//! The scheduler evicts them and nominates their pod in the background, while it goes on to the next pod. An
//! answer for that one must wait until the watch shows all this, or both could be given the same room.

use std::{collections::HashMap, time::Duration};

use linkmap_k8s::pod::Pod;
use tokio::time::Instant;

use crate::{ledger::Ledger, preempt::VictimsByNode};

/// The scheduler is given this long to act on an answer.
const ACTION_DEADLINE: Duration = Duration::from_secs(2);
/// A nomination is checked this long after the scheduler has tried its pod.
const CHECK_AFTER: Duration = Duration::from_secs(3);

/// The latest answers, and the pods whose nominations are to be checked.
#[derive(Default)]
pub struct Nominations {
    /// Maps a pod's UID to the victims that were named for it on each node, and to when.
    answers: HashMap<String, (VictimsByNode, Instant)>,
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

    pub fn note_answer(&mut self, pod: &Pod, victims: &VictimsByNode) {
        self.note_attempt(pod);
        if !victims.is_empty() {
            self.answers.insert(pod.uid.clone(), (victims.clone(), Instant::now()));
        }
    }

    /// Returns until when to wait for the earlier preemptions that can bear on this pod's victims. It returns
    /// nothing once the ledger shows them all.
    pub fn pending_until(&self, ledger: &Ledger, pod: &Pod, proposed: &VictimsByNode) -> Option<Instant> {
        let bears_on_it = |uid: &String, victims: &VictimsByNode| match *uid == pod.uid {
            true => pod.nominated_node.is_some(),
            false => victims.keys().any(|node| proposed.contains_key(node)),
        };
        let earlier = self.answers.iter().filter(|(uid, (victims, time))| {
            time.elapsed() < ACTION_DEADLINE
                && bears_on_it(uid, victims)
                && !is_carried_out(ledger, uid, victims)
        });
        earlier.map(|(_, (_, time))| *time + ACTION_DEADLINE).max()
    }

    /// Returns the pods whose check is due. One for which the scheduler may still be evicting has to wait.
    pub fn take_due(&mut self, now: Instant) -> Vec<String> {
        self.answers.retain(|_, (_, time)| now - *time < CHECK_AFTER);
        let due = self.checks.extract_if(|uid, time| *time <= now && !self.answers.contains_key(uid));
        due.map(|(uid, _)| uid).collect()
    }
}

/// Says whether the watch has shown all that the scheduler does with these victims for the pod.
fn is_carried_out(ledger: &Ledger, uid: &str, victims: &VictimsByNode) -> bool {
    let Some(pod) = ledger.pod(uid) else { return true };
    let chosen = pod.nominated_node.as_ref().and_then(|node| victims.get(node));
    pod.node.is_some() || chosen.is_some_and(|victims| victims.are_ending(ledger))
}
