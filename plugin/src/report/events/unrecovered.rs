//! Stores who was last told of a fault, so that the next plugin can tell them of its end.
//!
//! Resetting a card takes the plugin off the node, so many faults end while none runs.

use std::{collections::BTreeSet, sync::Arc};

use linkmap::state::{Lifetime, Record, Store};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::notice::{Notice, Subject, Topic};
use crate::holders::Snapshot;

/// The subjects whose last Event, from any of the node's plugins, was of a fault. This is also the stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Unrecovered(BTreeSet<Subject>);

impl Record for Unrecovered {
    // After a reboot, a link that is still dead is no longer known to be at fault.
    const LIFETIME: Lifetime = Lifetime::Boot;
    const IF_UNREADABLE: &str = "a fault that has ended meanwhile gets no Event";
    const IF_UNWRITTEN: &str = "a fault that ends during a restart will get no Event";
}

pub async fn load(store: &Store<Unrecovered>) -> BTreeSet<Subject> {
    let store = store.clone();
    let stored = spawn_blocking(move || store.update(|stored| stored.clone())).await;
    stored.ok().flatten().unwrap_or_default().0
}

/// Notes an Event that was sent, and forgets the pods that have gone.
pub async fn note(store: &Store<Unrecovered>, Notice { subject, reason, .. }: &Notice, now: Arc<Snapshot>) {
    if !matches!(subject.topic, Topic::Card { .. } | Topic::Links { .. }) {
        return;
    }
    let (store, subject, is_recovery) = (store.clone(), subject.clone(), reason.is_recovery());
    let change = move |stored: &mut Option<Unrecovered>| {
        let Unrecovered(subjects) = stored.get_or_insert_default();
        let has_gone = |uid: &String| now.pods().is_synced() && now.pods().by_kubelet_uid(uid).is_none();
        subjects.retain(|other| *other != subject && !other.pod.as_ref().is_some_and(has_gone));
        subjects.extend((!is_recovery).then_some(subject));
    };
    drop(spawn_blocking(move || store.update(change)).await);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_version_1_record_opens_whole() {
        let file: serde_json::Value =
            include_str!("../../../../testdata/formats/events-v1.json").parse().unwrap();
        assert_eq!(
            serde_json::to_value(Unrecovered::deserialize(&file["state"]).unwrap()).unwrap(),
            file["state"]
        );
    }
}
