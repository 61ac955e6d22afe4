//! Publishes the labels of the free cards, which depend on the holders.

mod combine;
mod resources;

use std::{convert::Infallible, path::Path, sync::Arc, time::Duration};

use anyhow::Result;
use linkmap::host::next_poll;
use linkmap::labels::{LabelFile, Labels, Writer};
use linkmap_daemon::retry::Retry;
use tokio::sync::watch;

use self::resources::{FreeResource, PickCache};
use crate::{holders::Snapshot, inventory::Inventory};

/// Another plugin sends no notification when its cards change, so its figures are read this often.
const POLL_OTHERS: Duration = Duration::from_millis(500);
const POLL_FILE: Duration = Duration::from_secs(5);

/// Returns the name of the label file. Each node group has its own, since two groups' plugins may share a node.
///
/// NFD reads files in the order of their names, and the last one wins. The `_` puts a group's file after one that a
/// plugin without a group has left.
fn file_name(node_group: Option<&str>) -> String {
    node_group.map_or("linkmap-plugin.txt".into(), |group| format!("linkmap-plugin_{group}.txt"))
}

/// Keeps the label file current, from the time that the flags or the config call for the pod watch.
pub async fn publish(
    mut holders: watch::Receiver<Arc<Snapshot>>,
    features_dir: &Path,
    node_group: Option<&str>,
    expiry: Duration,
) -> Infallible {
    let _ = holders.wait_for(|now| now.inventory().needs_pods).await;
    let mut file = LabelFile::new(features_dir.join(file_name(node_group)), None, expiry);
    let mut reader = Reader {
        holders,
        node_group,
        picks: PickCache::default(),
        // The plugins of all node groups meet under one name, since they can have the same source.
        writer: Writer::new(&features_dir.join(file_name(None))),
        has_company: false,
        retry: Retry::default(),
    };
    let mut writes = Retry::default();
    loop {
        file.wait_for_turn(&reader.labels().await).await;
        // Pods may have come and gone during that wait.
        match file.update(&reader.labels().await).await {
            Ok(()) => writes.succeeded("recovered: the labels are written again"),
            Err(error) => writes.failed(format!("{error:#}; will retry")),
        }
        let poll = if reader.has_company { POLL_OTHERS } else { POLL_FILE };
        tokio::select! {
            Ok(()) = reader.holders.changed() => {}
            () = next_poll(poll.min(expiry / 8)) => {}
        }
    }
}

/// Works out the labels from this plugin's holders, and from what the node's other plugins have free.
struct Reader<'a> {
    holders: watch::Receiver<Arc<Snapshot>>,
    node_group: Option<&'a str>,
    picks: PickCache,
    writer: Writer,
    /// Is true if another plugin has cards of one of this plugin's sources.
    has_company: bool,
    retry: Retry,
}

impl Reader<'_> {
    async fn labels(&mut self) -> Labels {
        let now = self.holders.borrow_and_update().clone();
        let own = self.own_resources(&now).await.unwrap_or_else(|error| {
            self.retry.failed(format!(
                "{error}. Devices are still served, but the labels of free cards expire and no cards are written back"
            ));
            None
        });
        let others = self.writer.exchange(&own.clone().unwrap_or_default()).concat();
        self.has_company = others.iter().any(|other| now.inventory().sources.contains(&&*other.source));
        let Some(own) = own else { return Labels::all_unknown() };

        combine::labels(&[own, others].concat(), self.node_group, &now.inventory().unknown_links)
    }

    /// Describes this plugin's resources, unless some of their holders may be unknown.
    async fn own_resources(&mut self, now: &Snapshot) -> Result<Option<Vec<FreeResource>>> {
        let Inventory { needs_pods, uses_dra, .. } = *now.inventory();
        if !needs_pods || !now.pods().is_synced() || uses_dra && now.allocated.is_none() {
            return Ok(None);
        }
        let all = resources::describe(now, self.node_group, &mut self.picks).await?;
        self.retry.succeeded("recovered: the kubelet's checkpoint is readable again");
        Ok(Some(all))
    }
}
