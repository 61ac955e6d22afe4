//! Agrees with the node's other sidecars of the same label file, as those of two Helm releases.
//!
//! Each labels what any of them would. If their other flags differ, only those with the first set of flags write.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use linkmap::labels::Writer;
use serde::{Deserialize, Serialize};

use crate::args::{Args, Input, Scope};

/// A sidecar that has ended counts for this long, or for a shorter expiry, since it may be restarting.
const RESTART_TIME: Duration = Duration::from_secs(300);

/// Says what one sidecar stands for.
#[derive(Serialize, Deserialize)]
struct Peer {
    scope: Scope,
    /// Has the other flags that change its labels, while its readings are good.
    flags: Option<String>,
}

/// Represents this sidecar among the others.
pub struct Peers {
    writer: Writer,
    scope: Scope,
    flags: String,
    restart_time: Duration,
    /// Lists the scopes of the others, each with the time at which it was last seen.
    scopes: Vec<(Scope, Instant)>,
    /// Lists the flags of those whose readings are good.
    other_flags: Vec<String>,
}

impl Peers {
    pub fn new(label_file: &Path, args: &Args) -> Self {
        let Input { partitions, from, ignore_xids, recover_after_seconds, fabric_check, rdma, .. } =
            &args.input;
        let flags = (
            partitions,
            from,
            ignore_xids,
            recover_after_seconds,
            fabric_check,
            rdma,
            args.expiry,
            &args.xe_links,
        );
        Self {
            writer: Writer::new(label_file),
            scope: args.input.scope(),
            flags: format!("{flags:?}"),
            restart_time: if args.expiry.is_zero() { RESTART_TIME } else { args.expiry.min(RESTART_TIME) },
            scopes: Vec::new(),
            other_flags: Vec::new(),
        }
    }

    /// Tells the others whether this sidecar's readings are good, and returns the scope of all.
    pub fn exchange(&mut self, is_reading: bool) -> Scope {
        let own = Peer { scope: self.scope.clone(), flags: is_reading.then(|| self.flags.clone()) };
        self.other_flags.clear();
        for Peer { scope, flags } in self.writer.exchange(&own) {
            self.scopes.retain(|(other, _)| *other != scope);
            self.scopes.push((scope, Instant::now()));
            self.other_flags.extend(flags);
        }
        self.scopes.retain(|(_, seen)| seen.elapsed() < self.restart_time);
        self.scopes.iter().fold(own.scope, |all, (other, _)| Scope {
            cards: all.cards.or(other.cards.clone()),
            has_vendor_labels: all.has_vendor_labels || other.has_vendor_labels,
        })
    }

    /// Says whether another sidecar keeps the file. After a failed reading, any with a good one does.
    pub fn is_left_to_another(&self, is_reading: bool) -> bool {
        self.other_flags.iter().any(|flags| !is_reading || *flags < self.flags)
    }
}
