//! Watches a set of objects, and notices when the watch has stopped working.
//!
//! After an error it resumes where it was. Before Kubernetes 1.31, a list makes the API server read every
//! pod from etcd, and all nodes would send theirs at once. kube's own watcher resumes too, but does not say when
//! it has.

use std::{collections::HashSet, convert::Infallible, mem::take, pin::pin, time::Duration};

use anyhow::{Context, Result};
use futures::{AsyncBufReadExt, TryFutureExt};
use itertools::Itertools;
use kube::api::{ListParams, WatchParams};
use linkmap_daemon::retry::Retry;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    api::Api,
    client::{ApiError, explain, in_time},
    objects::{Metadata, Watched, field},
};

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
const MAX_UNREADABLE: usize = 10_000;

/// Says what a watch has learned.
pub enum WatchEvent<T> {
    /// Every object as of one moment. Later events follow in the server's order.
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
pub async fn watch<T: Watched>(
    api: Api,
    fields: &str,
    consequence: &str,
    mut apply: impl FnMut(WatchEvent<T>),
) -> Infallible {
    let kind = api.plural();
    let mut retry = Retry::default();
    let mut watcher = Watcher { api: &api, fields, version: None, unreadable: HashSet::new() };
    loop {
        let mut synced_since = None;
        let apply_and_log = |event| {
            if matches!(event, WatchEvent::Listed(_) | WatchEvent::Resumed) {
                retry.log_recovery(&format!("recovered: watching {kind} again"));
                synced_since = Some(Instant::now());
            }
            apply(event);
        };
        let probe = async {
            loop {
                sleep(PROBE_PERIOD).await;
                in_time(api.client.apiserver_version().map_err(explain)).await?;
            }
        };
        let Err(error): Result<Infallible> = tokio::select! {
            ended = Box::pin(watcher.run(apply_and_log)) => ended,
            ended = Box::pin(probe) => ended,
        };
        apply(WatchEvent::Disconnected);
        retry.failed(format!("cannot watch {kind}: {error}. Until that is mended, {consequence}"));
        if synced_since.is_some_and(|time| time.elapsed() > STEADY) {
            retry.reset_delay();
        }
        retry.wait().await;
    }
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: Version,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    resource_version: String,
    r#continue: Option<String>,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: String,
    #[serde(borrow)]
    object: &'a RawValue,
}

struct Watcher<'a> {
    api: &'a Api,
    fields: &'a str,
    /// The resource version of the last event, unless a list is due.
    version: Option<String>,
    /// The names of the unreadable objects that were logged.
    unreadable: HashSet<String>,
}

impl Watcher<'_> {
    /// Lists the objects if that is due, and then watches them until something fails.
    async fn run<T: Watched>(&mut self, mut apply: impl FnMut(WatchEvent<T>)) -> Result<Infallible> {
        let mut is_synced = self.version.is_none();
        if is_synced {
            let listed = timeout(LIST_DEADLINE, self.list()).await.context("the list did not arrive")??;
            apply(WatchEvent::Listed(listed));
        }
        loop {
            // A watch that runs into the deadline is replaced like any other. The probe tells if the server is gone.
            let ended = timeout(WATCH_DEADLINE, self.follow(&mut is_synced, &mut apply)).await;
            if let Ok(Err(error)) = ended {
                self.version.take_if(|_| ApiError::code_of(&error) == Some(ApiError::GONE));
                return Err(error);
            }
        }
    }

    async fn list<T: Watched>(&mut self) -> Result<Vec<T>> {
        let mut params = ListParams::default().fields(self.fields).limit(PAGE_SIZE);
        let mut listed = Vec::new();
        loop {
            let json = self.api.list(&params).await?;
            let Page { metadata, items } = serde_json::from_str(&json).context("the answer is no list")?;
            listed.extend(items.into_iter().flatten().map(|object| self.read(object.get())));
            params.continue_token = metadata.r#continue.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                self.version = Some(metadata.resource_version);
                return Ok(listed);
            }
        }
    }

    /// Passes on the events of one request, until the server ends it.
    async fn follow<T: Watched>(
        &mut self,
        is_synced: &mut bool,
        apply: &mut impl FnMut(WatchEvent<T>),
    ) -> Result<()> {
        let params = WatchParams::default().fields(self.fields).timeout(WATCH_SECONDS);
        let mut body = pin!(self.api.watch(&params, self.version.as_deref().unwrap_or_default()).await?);
        let mut caught_up = pin!(sleep(CATCH_UP));
        let mut line = Vec::new();
        loop {
            tokio::select! {
                read = body.read_until(b'\n', &mut line) => read.context("the connection broke")?,
                () = &mut caught_up, if !*is_synced => {
                    *is_synced = true;
                    apply(WatchEvent::Resumed);
                    continue;
                }
            };
            if !line.ends_with(b"\n") {
                // A server that ends each watch at once must not be asked without a pause.
                caught_up.await;
                return Ok(());
            }
            self.parse_event(&String::from_utf8_lossy(&take(&mut line)))?.map(&mut *apply);
        }
    }

    /// Reads one line of a watch, and notes its version.
    fn parse_event<T: Watched>(&mut self, line: &str) -> Result<Option<WatchEvent<T>>> {
        // Resuming would bring such a line again.
        let event = serde_json::from_str(line).inspect_err(|_| self.version = None);
        let Event { r#type, object } = event.context("it sent a line that is no event")?;
        let event = match r#type.as_str() {
            "ADDED" | "MODIFIED" => Some(WatchEvent::Applied(self.read(object.get()))),
            "DELETED" => Some(WatchEvent::Deleted(self.read(object.get()))),
            "ERROR" => return Err(serde_json::from_str::<ApiError>(object.get())?.into()),
            _ => None,
        };
        self.version = field(object.get(), &["metadata", "resourceVersion"]).or(self.version.take());
        Ok(event)
    }

    /// Reads one object. One that cannot be read is named in the log once, and costs only itself.
    fn read<T: Watched>(&mut self, json: &str) -> T {
        serde_json::from_str::<T::Object>(json).map(T::from).unwrap_or_else(|error| {
            let Metadata { namespace, name, .. } = Metadata::salvage(json);
            let name = namespace.into_iter().chain(name).join("/");
            if self.unreadable.len() >= MAX_UNREADABLE {
                self.unreadable.clear();
            }
            if self.unreadable.insert(name.clone()) {
                let kind = self.api.plural().trim_end_matches('s');
                let name = name.escape_debug();
                tracing::warn!(
                    "the {kind} {name} cannot be read, and is skipped: {:.200}",
                    error.to_string()
                );
            }
            T::salvage(json)
        })
    }
}
