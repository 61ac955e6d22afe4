//! Writes the files from which Gemini takes each card's time shares.

use std::{
    collections::HashMap,
    convert::Infallible,
    fs::{self, OpenOptions},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use itertools::Itertools;
use linkmap::host::{Host, atomic_file};
use linkmap_daemon::retry::Retry;
use linkmap_k8s::kubeshare::{Quota, QuotaTable};
use tokio::{sync::watch, task::spawn_blocking, time::timeout};

use crate::prepare::gemini;

/// When KubeShare's launcher starts, it resets the quota files and forgets the ports, and says nothing.
const RECHECK: Duration = Duration::from_secs(2);

/// Keeps the files equal to the latest table of each card.
pub async fn keep_current(
    host: &Host,
    mut tables: watch::Receiver<HashMap<String, QuotaTable>>,
) -> Infallible {
    let mut retry = Retry::default();
    loop {
        let _ = timeout(RECHECK, tables.changed()).await;
        let host = host.clone();
        let tables = tables.borrow_and_update().clone();
        // One card's failure must not keep the others' files from being written.
        let write_all =
            move || tables.values().map(|table| write_table(&host, table)).fold(Ok(()), Result::and);
        match spawn_blocking(write_all).await.map_err(Into::into).flatten() {
            Ok(()) => retry.succeeded("recovered: Gemini's files are written again"),
            Err(error) => retry.failed(format!("{error:#}; will retry")),
        }
    }
}

fn write_table(host: &Host, QuotaTable { card, quotas }: &QuotaTable) -> Result<()> {
    let text = |entry: fn(&Quota) -> String| {
        [quotas.len().to_string()].into_iter().chain(quotas.iter().map(entry)).join("\n") + "\n"
    };
    write(host, &format!("/kubeshare/scheduler/config/{card}"), &text(Quota::share_entry))?;
    let ports = format!("/kubeshare/scheduler/podmanagerport/{card}");
    write(host, &ports, &text(Quota::port_entry))?;
    // A restarted launcher starts no pod manager until it is told of this file again.
    announce(&host.path(&ports))
}

/// Replaces the file and announces it, unless it already holds `text`.
pub fn write(host: &Host, host_path: &str, text: &str) -> Result<()> {
    let path = host.path(host_path);
    let directory = atomic_file::directory_of(&path);
    fs::create_dir_all(directory).with_context(|| format!("cannot make {}", directory.display()))?;
    if atomic_file::update(&path, &gemini::staging_directory(host), text.as_bytes())? {
        announce(&path)
    } else {
        Ok(())
    }
}

/// Opens the file for writing and closes it. That is all that Gemini watches for, and a rename never shows it.
fn announce(path: &Path) -> Result<()> {
    OpenOptions::new().write(true).open(path).with_context(|| format!("cannot open {}", path.display()))?;
    Ok(())
}
