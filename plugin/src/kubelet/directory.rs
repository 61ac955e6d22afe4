//! Notices changes in the kubelet's plugin directory.

use std::{convert::Infallible, future::pending, path::Path, time::Duration};

use futures::StreamExt;
use inotify::{Inotify, WatchMask};
use linkmap::host::PathWatch;
use linkmap::host::next_poll;
use tokio::sync::watch;

pub const KUBELET: &str = "kubelet.sock";
pub const CHECKPOINT: &str = "kubelet_internal_checkpoint";
/// inotify is quicker than a poll, and costs nothing at rest. The directory may also be replaced, unwatched.
const POLL: Duration = Duration::from_secs(1);

/// Ticks `changes` whenever something in `directory` may have changed.
pub async fn watch(directory: &Path, changes: watch::Sender<()>) -> Infallible {
    let notify = async {
        let mask = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVED_TO | WatchMask::CLOSE_WRITE;
        let events = Inotify::init().and_then(|inotify| {
            inotify.watches().add(directory, mask)?;
            inotify.into_event_stream(vec![0; 1024])
        });
        match events {
            Ok(mut events) => {
                while let Some(Ok(_)) = events.next().await {
                    changes.send_replace(());
                }
            }
            Err(error) => tracing::info!("no inotify on {} ({error}), so it is polled", directory.display()),
        }
        pending().await
    };
    let poll = async {
        loop {
            let mut paths = PathWatch::of(directory);
            paths.add(directory.join(CHECKPOINT));
            changes.send_replace(());
            while !paths.changed() {
                next_poll(POLL).await;
            }
        }
    };
    tokio::select! {
        never = notify => never,
        never = poll => never,
    }
}
