//! The node's end of KubeShare's protocol: takes each card's table, and writes it for Gemini.

use std::{
    cell::RefCell,
    collections::HashMap,
    convert::Infallible,
    fs::{self, OpenOptions},
    future::pending,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use linkmap::atomic_file;
use linkmap_daemon::log::RetryLog;
use linkmap_k8s::kubeshare::{
    self, CardList, HEARTBEAT, HEARTBEAT_PERIOD, HELLO, LineReader, MAX_POD_KEY, Quota, QuotaTable,
};
use tokio::{
    net::TcpStream,
    time::{interval, sleep, timeout},
};

use crate::{host::Host, limit::GEMINI_ADDRESS, shared::Shared};

const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_WAIT: Duration = Duration::from_secs(8);
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// When KubeShare's launcher starts, it resets the quota files and forgets the ports, and says nothing.
const RECHECK: Duration = Duration::from_secs(2);

pub async fn run(manager: Option<&str>, shared: &Shared) -> Infallible {
    let Some(manager) = manager else { return pending().await };
    let files = Files { host: &shared.host, tables: RefCell::default() };
    let talk = async {
        let (mut retry_log, mut wait) = (RetryLog::default(), FIRST_WAIT);
        loop {
            let started = Instant::now();
            let Err(error) = session(manager, shared, &files, &mut retry_log).await;
            retry_log.fail(format!("no time shares from {manager}: {error:#}; the last ones stay in force"));
            wait = if started.elapsed() > LONGEST_WAIT { FIRST_WAIT } else { LONGEST_WAIT.min(wait * 2) };
            sleep(wait.mul_f32(0.5 + fastrand::f32())).await;
        }
    };
    let mend = async {
        let mut retry_log = RetryLog::default();
        loop {
            sleep(RECHECK).await;
            match files.write_all() {
                Ok(()) => retry_log.recover("recovered: Gemini's files are written again"),
                Err(error) => retry_log.fail(format!("{error:#}; will retry")),
            }
        }
    };
    tokio::select! {
        never = talk => never,
        never = mend => never,
    }
}

/// The cards that are shared by memory.
fn own_cards(shared: &Shared) -> CardList {
    let mut devices = CardList::default();
    for resource in shared.resources.borrow().iter() {
        let Some(unit) = resource.unit_mib() else { continue };
        for (units, at) in resource.units.iter().map(|unit| unit.card).dedup_with_count() {
            let device = &resource.pool.cards[at].device;
            if kubeshare::is_card_id(&device.id) {
                devices.0.insert(device.id.clone(), device.memory_mib.unwrap_or(unit * units as u64));
            }
        }
    }
    devices
}

async fn session(
    manager: &str,
    shared: &Shared,
    files: &Files<'_>,
    retry_log: &mut RetryLog,
) -> Result<Infallible> {
    let mut changes = shared.resources.subscribe();
    while shared.status.unscanned.get() > 0 && own_cards(shared).0.is_empty() {
        let _ = timeout(FIRST_WAIT, changes.changed()).await;
    }
    let devices = own_cards(shared);
    let name = ["POD_NAME", "HOSTNAME"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok())
        .context("POD_NAME is not set")?;
    anyhow::ensure!(linkmap::labels::is_domain(&name), "{name:?} is not a pod's name; set POD_NAME");

    let mut stream = timeout(CONNECT_DEADLINE, TcpStream::connect(manager)).await.context("timed out")??;
    // Where Gemini runs in another pod, that pod writes its own address.
    let given = std::env::var("KUBESHARE_SCHEDULER_IP").ok();
    if given.is_some() || !shared.host.has(GEMINI_ADDRESS) {
        let address = given.unwrap_or(stream.local_addr()?.ip().to_string());
        write(&shared.host, GEMINI_ADDRESS, &format!("{address}\n"))?;
    }
    let (reader, mut writer) = stream.split();
    kubeshare::send(&mut writer, format!("{HELLO}{name}\n{devices}")).await?;

    let (mut lines, mut heartbeat) = (LineReader::new(reader), interval(HEARTBEAT_PERIOD));
    loop {
        tokio::select! {
            _ = heartbeat.tick() => kubeshare::send(&mut writer, HEARTBEAT).await?,
            _ = changes.changed() => if own_cards(shared) != devices {
                bail!("the node's cards have changed");
            },
            line = lines.next() => match QuotaTable::parse(&line?) {
                Ok(mut table) if devices.0.contains_key(&table.card) => {
                    retry_log.recover(&format!("recovered: time shares come from {manager} again"));
                    // An older manager admits longer names. Such a pod must not cost the others their table.
                    for Quota { pod, .. } in table.quotas.extract_if(.., |quota| quota.pod.len() > MAX_POD_KEY) {
                        tracing::warn!("{pod} gets no time share: Gemini takes at most {MAX_POD_KEY} bytes for that name");
                    }
                    files.take(table);
                }
                Ok(_) => retry_log.fail(format!("{manager} sent a table for a card that is not ours; it is ignored")),
                Err(error) => retry_log.fail(format!("{manager} sent a malformed line, which is ignored: {error}")),
            },
        }
    }
}

struct Files<'a> {
    host: &'a Host,
    tables: RefCell<HashMap<String, QuotaTable>>,
}

impl Files<'_> {
    fn take(&self, table: QuotaTable) {
        // A failure is reported, and mended, by the next `write_all`.
        let _ = self.write(&table);
        self.tables.borrow_mut().insert(table.card.clone(), table);
    }

    fn write_all(&self) -> Result<()> {
        let results = self.tables.borrow().values().map(|table| self.write(table)).collect_vec();
        results.into_iter().collect()
    }

    fn write(&self, QuotaTable { card, quotas }: &QuotaTable) -> Result<()> {
        let text = |entry: fn(&Quota) -> String| {
            [quotas.len().to_string()].into_iter().chain(quotas.iter().map(entry)).join("\n") + "\n"
        };
        write(self.host, &format!("/kubeshare/scheduler/config/{card}"), &text(Quota::share_entry))?;
        let ports = format!("/kubeshare/scheduler/podmanagerport/{card}");
        write(self.host, &ports, &text(Quota::port_entry))?;
        // A restarted launcher starts no pod manager until it is told of this file again.
        announce(&self.host.path(&ports))
    }
}

/// Replaces the file and announces it, unless it already holds `text`.
fn write(host: &Host, host_path: &str, text: &str) -> Result<()> {
    let path = host.path(host_path);
    if fs::read(&path).is_ok_and(|stored| stored == text.as_bytes()) {
        return Ok(());
    }
    let directory = atomic_file::directory_of(&path);
    fs::create_dir_all(directory).with_context(|| format!("cannot make {}", directory.display()))?;
    // Staged elsewhere, since the launcher takes every name in these directories for a card's.
    atomic_file::replace(&path, &atomic_file::hidden_directory(&host.path("/kubeshare")), text.as_bytes())?;
    announce(&path)
}

/// Opens the file for writing and closes it. That is all that Gemini watches for, and a rename never shows it.
fn announce(path: &Path) -> Result<()> {
    OpenOptions::new()
        .write(true)
        .open(path)
        .map(drop)
        .with_context(|| format!("cannot open {}", path.display()))
}
