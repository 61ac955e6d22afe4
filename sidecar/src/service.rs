//! Runs the loop that keeps the label file and the snapshot up to date.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use linkmap::{
    history::Snapshot,
    labels::{self, Label, LabelFile, Labels, file},
    model::{Access, DeviceInfo},
    source::restart_error,
    state::{Place, StateDir, Store},
};
use linkmap_daemon::{log::WarningLog, retry::Retry};
use tokio::time::sleep;

use crate::{
    args::{Args, OnExit},
    peers::Peers,
    reader::Reader,
    reading::Reading,
    status::Status,
};

const SHORTEST_WAIT: Duration = Duration::from_secs(1);

pub async fn run(args: &Args) -> Result<()> {
    let access = if args.prints_labels() { Access::ReadOnly } else { Access::ReadWrite };
    let state = StateDir::new(args.features_dir(), access);
    // This may wait on a pipe, which only an unhandled signal would interrupt.
    let mut reader = Reader::new(args, &state)?;
    let stop = linkmap_daemon::process::stop_signal()?;
    let name = reader.name;
    StateDir::take_over(name);
    let mut publisher = Publisher::new(args, name, &state)?;
    if args.once {
        let once = async { publisher.publish(&reader.read_settled().await?).await };
        tokio::select! {
            result = once => return result,
            () = stop => bail!("stopped before the labels were written"),
        }
    }

    let status = Arc::new(Status::new());
    let server = linkmap_daemon::status::serve(args.common.listen, status.clone()).await?;
    tracing::info!("linkmap-sidecar {} reads {}", env!("CARGO_PKG_VERSION"), reader.place);
    tokio::select! {
        // The labels stay whatever --on-exit says, since a bad reading never changes them.
        Err(error) = keep_current(&mut reader, &mut publisher, &status, &state) => return Err(error),
        Err(error) = server => return Err(error),
        Err(error) = state.fail_on_lost_mount(name) => return Err(error),
        () = stop => {}
    }
    state.refresh();
    let is_left = publisher.peers.as_mut().is_some_and(|peers| {
        peers.exchange(false);
        peers.is_left_to_another(false)
    });
    match &publisher.file {
        Some(file) if args.on_exit == OnExit::Remove && !is_left => file.remove().await,
        _ => Ok(()),
    }
}

async fn keep_current(
    reader: &mut Reader,
    publisher: &mut Publisher<'_>,
    status: &Status,
    state: &StateDir,
) -> Result<Infallible> {
    let interval = publisher.args.interval;
    let (mut reads, mut writes) = (Retry::default(), Retry::default());
    // What an earlier run has stored is kept whole even if no reading ever succeeds.
    publisher.snapshots.refresh();
    reader.history.update(|_| ());
    sleep(publisher.args.startup_delay).await;
    let mut is_reading = true;
    loop {
        if let Some(peers) = &mut publisher.peers {
            reader.scope = peers.exchange(is_reading);
        }
        let reading = reader.read().await;
        is_reading = reading.is_ok();
        let (written, wait) = match reading {
            Ok(reading) => {
                tracing::debug!("read {reading:?}");
                reads.succeeded(&format!("recovered: readings from {} are good again", reader.place));
                let written = publisher.publish(&reading).await;
                let left = publisher.file.as_ref().and_then(LabelFile::time_left);
                let details = reader.details(&reading);
                status.read(
                    reading.topology,
                    details,
                    &written,
                    Instant::now() + left.unwrap_or(interval * 3),
                );
                if written.is_ok() {
                    writes.succeeded("recovered: the labels are written again");
                }
                // An interval longer than the expiry must not let the labels lapse.
                (written, left.and_then(|left| left.checked_sub(publisher.args.expiry / 2)))
            }
            Err(failure) if failure.needs_restart => return Err(restart_error(&failure.message)),
            Err(failure) => {
                let message =
                    format!("reading failed, so the labels stay as they are: {}", reader.describe(&failure));
                reads.failed_with(&failure.cause.to_string(), &message);
                status.failed(&failure);
                (publisher.expire().await, publisher.file.as_ref().and_then(LabelFile::time_left))
            }
        };
        if let Err(error) = written {
            writes.failed(format!("{error:#}; will retry"));
        }
        state.refresh();
        linkmap_daemon::process::release_memory();
        sleep(
            wait.filter(|wait| !wait.is_zero()).map_or(interval, |wait| wait.clamp(SHORTEST_WAIT, interval)),
        )
        .await;
    }
}

struct Publisher<'a> {
    args: &'a Args,
    source: &'static str,
    /// Is `None` when the labels are printed.
    file: Option<LabelFile>,
    /// Is `None` then too, and for a single run.
    peers: Option<Peers>,
    snapshots: Store<Snapshot>,
    last: Option<Rendered>,
    logged: Vec<Label>,
    warnings: WarningLog,
    snapshot_warnings: WarningLog,
}

struct Rendered {
    reading: Reading,
    labels: Labels,
    snapshot: Snapshot,
}

impl<'a> Publisher<'a> {
    fn new(args: &'a Args, source: &'static str, state: &StateDir) -> Result<Self> {
        let name = if source == "intel" { file::INTEL_FILE.into() } else { format!("linkmap-{source}.txt") };
        let path = args.dst_file_path.clone().unwrap_or_else(|| args.features_dir().join(name));
        let is_directory = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        ensure!(!is_directory, "--dst-file-path {} is a directory; name a file in it", path.display());
        Ok(Self {
            args,
            source,
            snapshots: state.open(Place::Snapshot { source }),
            peers: (!args.prints_labels() && !args.once).then(|| Peers::new(&path, args)),
            file: (!args.prints_labels()).then(|| LabelFile::new(path, args.tmp_dir_prefix(), args.expiry)),
            last: None,
            logged: Vec::new(),
            warnings: WarningLog::default(),
            snapshot_warnings: WarningLog::default(),
        })
    }

    async fn publish(&mut self, reading: &Reading) -> Result<()> {
        let rendered = match self.last.take() {
            Some(last) if last.reading == *reading => last,
            _ => {
                // A run that only prints the labels leaves the reasons to `show`.
                let devices = reading.topology.devices.iter().filter(|_| self.file.is_some());
                let degraded = devices.filter_map(DeviceInfo::degradation_warning);
                self.warnings.set(reading.warnings(&self.args.xe_links).into_iter().chain(degraded).unique());
                let labels = reading.labels(self.source, &self.args.xe_links)?;
                Rendered { reading: reading.clone(), labels, snapshot: Snapshot::new(reading.snapshot())? }
            }
        };
        let Rendered { labels, snapshot, .. } = self.last.insert(rendered);

        if let Some(file) = &mut self.file {
            self.snapshots.update(|stored| *stored = Some(snapshot.clone()));
            let unconfirmed = self.snapshots.confirm(self.source).err();
            let unconfirmed =
                unconfirmed.map(|error| format!("cannot renew the time of the snapshot: {error}"));
            self.snapshot_warnings.set(self.snapshots.contents().warnings().into_iter().chain(unconfirmed));
            if self.peers.as_ref().is_some_and(|peers| peers.is_left_to_another(true)) {
                ensure!(
                    file.has(&labels.known),
                    "another sidecar writes other labels to {}; give both the same flags, or run only one",
                    file.path().display()
                );
            } else {
                file.update(labels).await?;
            }
        }
        let labels = &labels.known;
        if self.logged != *labels {
            match &self.file {
                Some(file) => tracing::info!("{} holds {}", file.path().display(), labels.iter().join(" ")),
                None => linkmap_daemon::process::print(&labels::render(labels))?,
            }
            self.logged.clone_from(labels);
        }
        Ok(())
    }

    /// Takes the labels that have expired out of the file, after a failed reading.
    async fn expire(&mut self) -> Result<()> {
        let is_left = self.peers.as_ref().is_some_and(|peers| peers.is_left_to_another(false));
        let Some(file) = self.file.as_mut().filter(|_| !is_left) else { return Ok(()) };
        let was_current = file.time_left().is_some();
        file.update(&Labels::all_unknown()).await?;
        if was_current && file.time_left().is_none() {
            tracing::warn!(
                "the labels of links and health in {} expired without a good reading",
                file.path().display()
            );
            self.logged.clear();
        }
        Ok(())
    }
}
