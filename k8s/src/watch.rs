//! Watches a set of objects, and notices when the watch has stopped working.
//!
//! After an error it resumes where it was. Before Kubernetes 1.31, a list makes the API server read every
//! pod from etcd, and all nodes would send theirs at once. kube's own watcher resumes too, but does not say when
//! it has.

use std::{convert::Infallible, fmt::Debug, pin::pin, time::Duration};

use anyhow::{Context, Result};
use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    api::{ListParams, WatchEvent as ApiEvent, WatchParams},
};
use linkmap_daemon::{backoff::Backoff, log::RetryLog};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

use crate::client::{ApiError, call, explain};

/// A watch that has lasted this long counts as a success.
const STEADY: Duration = Duration::from_secs(5);
/// A resumed watch is given this long to send what was missed, or to say that it no longer can.
const CATCH_UP: Duration = Duration::from_millis(500);
/// The server ends each watch after this, so one that lasts much longer is on a dead connection.
const WATCH_SECONDS: u32 = 30;
const WATCH_DEADLINE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 10);
const PROBE_PERIOD: Duration = Duration::from_secs(15);
const LIST_DEADLINE: Duration = Duration::from_secs(300);
const PAGE_SIZE: u32 = 500;

/// Says what a watch has learned.
pub enum WatchEvent<T> {
    /// Holds every object as of one moment. Later events follow in the server's order.
    Listed(Vec<T>),
    Applied(T),
    Deleted(T),
    /// What is known may be out of date, until the next `Listed` or `Resumed`.
    Disconnected,
    /// The watch works again, and no event was lost.
    Resumed,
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
    let (kind, client) = (K::plural(&()), api.clone().into_client());
    let (mut retry_log, mut backoff) = (RetryLog::default(), Backoff::default());
    let mut watcher = Watcher { api, fields, version: None };
    loop {
        let mut synced_since = None;
        let apply_and_log = |event| {
            if matches!(event, WatchEvent::Listed(_) | WatchEvent::Resumed) {
                retry_log.recover(&format!("recovered: watching {kind} again"));
                synced_since = Some(Instant::now());
            }
            apply(event);
        };
        let probe = async {
            loop {
                sleep(PROBE_PERIOD).await;
                call(client.apiserver_version()).await?;
            }
        };
        let Err(error): Result<Infallible> = tokio::select! {
            ended = Box::pin(watcher.run(apply_and_log)) => ended,
            ended = Box::pin(probe) => ended,
        };
        apply(WatchEvent::Disconnected);
        retry_log.fail(format!("cannot watch {kind}: {error}. Until that is mended, {consequence}"));
        if synced_since.is_some_and(|time| time.elapsed() > STEADY) {
            backoff.reset();
        }
        backoff.wait().await;
    }
}

struct Watcher<'a, K> {
    api: Api<K>,
    fields: &'a str,
    /// Holds the resource version of the last event, unless a list is due.
    version: Option<String>,
}

impl<K: Resource + Clone + DeserializeOwned + Debug> Watcher<'_, K> {
    /// Lists the objects if that is due, and then watches them until something fails.
    async fn run<T>(&mut self, mut apply: impl FnMut(WatchEvent<T>)) -> Result<Infallible>
    where
        K: Into<T>,
    {
        let mut is_synced = self.version.is_none();
        if is_synced {
            let listed = timeout(LIST_DEADLINE, self.list()).await.context("the list did not arrive")??;
            apply(WatchEvent::Listed(listed));
        }
        loop {
            // A watch that runs into the deadline is replaced like any other. The probe tells if the server is gone.
            timeout(WATCH_DEADLINE, self.follow(&mut is_synced, &mut apply)).await.unwrap_or(Ok(()))?;
        }
    }

    async fn list<T>(&mut self) -> Result<Vec<T>>
    where
        K: Into<T>,
    {
        let (mut params, mut listed) =
            (ListParams::default().fields(self.fields).limit(PAGE_SIZE), Vec::new());
        loop {
            let page = self.api.list(&params).await.map_err(explain)?;
            listed.extend(page.items.into_iter().map(Into::into));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                self.version =
                    Some(page.metadata.resource_version.context("the list has no resource version")?);
                return Ok(listed);
            }
        }
    }

    /// Passes on the events of one request, until the server ends it.
    async fn follow<T>(&mut self, is_synced: &mut bool, apply: &mut impl FnMut(WatchEvent<T>)) -> Result<()>
    where
        K: Into<T>,
    {
        let params = WatchParams::default().fields(self.fields).timeout(WATCH_SECONDS);
        let version = self.version.clone().unwrap_or_default();
        let mut events =
            pin!(call(self.api.watch(&params, &version)).await.inspect_err(|error| self.expire_on(error))?);
        let mut caught_up = pin!(sleep(CATCH_UP));
        loop {
            let event = tokio::select! {
                event = events.next() => event,
                () = &mut caught_up, if !*is_synced => {
                    *is_synced = true;
                    apply(WatchEvent::Resumed);
                    continue;
                }
            };
            let (object, into_event): (K, fn(T) -> _) = match event
                .transpose()
                .map_err(|error| self.explain(error))?
            {
                Some(ApiEvent::Added(object) | ApiEvent::Modified(object)) => (object, WatchEvent::Applied),
                Some(ApiEvent::Deleted(object)) => (object, WatchEvent::Deleted),
                Some(ApiEvent::Bookmark(bookmark)) => {
                    self.version = Some(bookmark.metadata.resource_version);
                    continue;
                }
                Some(ApiEvent::Error(status)) => return Err(self.explain(kube::Error::Api(status))),
                None => {
                    // A server that ends each watch at once must not be asked without a pause.
                    caught_up.await;
                    return Ok(());
                }
            };
            self.version = object.resource_version().or(self.version.take());
            apply(into_event(object.into()));
        }
    }

    /// Explains an error in the events. An unreadable object calls for a list, since resuming would bring it again.
    fn explain(&mut self, error: kube::Error) -> anyhow::Error {
        self.version.take_if(|_| matches!(error, kube::Error::SerdeError(_)));
        let error = explain(error);
        self.expire_on(&error);
        error
    }

    /// Calls for a list if the server no longer has the version.
    fn expire_on(&mut self, error: &anyhow::Error) {
        self.version.take_if(|_| ApiError::code_of(error) == Some(ApiError::GONE));
    }
}
