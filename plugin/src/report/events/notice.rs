//! Describes an Event before it is sent.

use linkmap_k8s::pod::Pod;
use serde::{Deserialize, Serialize};

/// Says one thing to a pod's owner, or else to the node's.
pub struct Notice {
    pub subject: Subject,
    pub pod: Option<Pod>,
    pub reason: Reason,
    pub message: String,
}

/// Identifies what a series of Events is about. The last of them says how it stands.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Subject {
    /// The UID of the pod that is told, unless the node is.
    pub pod: Option<String>,
    pub topic: Topic,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Topic {
    /// `name` is how the Events call the `device`, which may stand for its whole card.
    Card {
        resource: String,
        device: String,
        name: String,
    },
    Links {
        resource: String,
    },
    Unlinked {
        resource: String,
        container: Option<String>,
    },
    /// `record` names the cordon in its store, and `devices` those that it covers.
    Cordon {
        record: String,
        devices: String,
    },
}

/// Lists the values of an Event's `reason`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    CardFailed,
    CardDegraded,
    CardRecovered,
    LinkNarrowed,
    LinkRecovered,
    UnlinkedCards,
    CardCordoned,
    CardUncordoned,
}

impl Reason {
    /// Says whether it ends what an earlier Event told.
    pub fn is_recovery(self) -> bool {
        matches!(self, Self::CardRecovered | Self::LinkRecovered | Self::CardUncordoned)
    }

    /// Returns the Event's `type`. A cordon is no fault.
    pub fn kind(self) -> &'static str {
        if self.is_recovery() || self == Self::CardCordoned { "Normal" } else { "Warning" }
    }
}

impl Notice {
    pub fn new(pod: Option<&Pod>, topic: Topic, reason: Reason, message: String) -> Self {
        Self {
            subject: Subject { pod: pod.map(|pod| pod.uid.clone()), topic },
            pod: pod.cloned(),
            reason,
            message,
        }
    }

    pub fn namespace(&self) -> &str {
        self.pod.as_ref().map_or("default", |pod| &pod.namespace)
    }
}
