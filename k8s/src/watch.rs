//! Watches a set of objects, and notices when the watch has stopped working.

use std::{
    convert::Infallible,
    fmt::Debug,
    time::{Duration, Instant},
};

use futures::StreamExt;
use kube::{
    Api, Resource,
    runtime::watcher::{self, Event, watcher},
};
use linkmap_daemon::{backoff::Backoff, log::RetryLog};
use serde::de::DeserializeOwned;

/// A watch that has lasted this long counts as a success.
const STEADY: Duration = Duration::from_secs(5);
/// The server ends each watch after this, so silence for longer shows a dead connection.
const WATCH_SECONDS: u32 = 30;
const SILENCE: Duration = Duration::from_secs(15);
const LIST_DEADLINE: Duration = Duration::from_secs(300);

/// Says what a watch has learned.
pub enum WatchEvent<T> {
    /// Holds every object as of one moment. Later events follow in the server's order.
    Listed(Vec<T>),
    Applied(T),
    Deleted(T),
    /// What is known may be out of date, until the next `Listed`.
    Disconnected,
}

/// Passes every event to `apply`, and reconnects for ever. `fields` is a field selector, or empty.
/// `consequence` tells the log what cannot be done during an outage.
pub async fn watch<K, T>(
    api: Api<K>,
    fields: &str,
    consequence: &str,
    mut apply: impl FnMut(WatchEvent<T>),
) -> Infallible
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Into<T> + 'static,
{
    let kind = K::plural(&());
    let config = watcher::Config::default().fields(fields).timeout(WATCH_SECONDS);
    let (mut retry_log, mut backoff) = (RetryLog::default(), Backoff::default());
    loop {
        // A watcher that resumes by itself says nothing when it has, so each error starts a new one.
        let mut events = Box::pin(watcher(api.clone(), config.clone()));
        let (started, mut listed, mut synced) = (Instant::now(), Vec::new(), false);
        let cause = loop {
            // The watcher reconnects to a silent server without a word, so silence is checked here.
            let event = match tokio::time::timeout(SILENCE, events.next()).await {
                Ok(Some(event)) => event,
                Ok(None) => break "the watch ended".to_owned(),
                Err(_) => match crate::client::call(api.clone().into_client().apiserver_version()).await {
                    Ok(_) if synced || started.elapsed() < LIST_DEADLINE => continue,
                    Ok(_) => break "the list did not arrive".to_owned(),
                    Err(error) => break error.to_string(),
                },
            };
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => listed.push(object.into()),
                Ok(Event::InitDone) => {
                    apply(WatchEvent::Listed(std::mem::take(&mut listed)));
                    retry_log.recover(&format!("recovered: watching {kind} again"));
                    synced = true;
                }
                Ok(Event::Apply(object)) => apply(WatchEvent::Applied(object.into())),
                Ok(Event::Delete(object)) => apply(WatchEvent::Deleted(object.into())),
                Err(error) => break describe(error),
            }
        };
        apply(WatchEvent::Disconnected);
        retry_log.fail(format!("cannot watch {kind}: {cause}. Until that is mended, {consequence}"));
        if synced && started.elapsed() > STEADY {
            backoff.reset();
        }
        backoff.wait().await;
    }
}

fn describe(error: watcher::Error) -> String {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => {
            crate::client::explain(error).to_string()
        }
        WatchError(status) => status.message,
        error => error.to_string(),
    }
}
