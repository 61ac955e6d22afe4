//! Runs the loop that keeps the label file and the snapshot up to date.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use linkmap::{
    history::Snapshot,
    labels::{self, Label, LabelFile, file},
    model::Access,
    source::restart_error,
    state::{Place, StateDir, Store},
};
use linkmap_daemon::{log::WarningLog, retry::Retry};
use tokio::time::sleep;

use crate::{
    args::{Args, OnExit},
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
    match &publisher.file {
        Some(file) if args.on_exit == OnExit::Remove => file.remove().await,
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
    let wait_until = |time: Option<SystemTime>| {
        let left = time.and_then(|time| time.duration_since(SystemTime::now()).ok());
        left.map_or(interval, |left| left.clamp(SHORTEST_WAIT, interval))
    };
    let (mut reads, mut writes) = (Retry::default(), Retry::default());
    // What an earlier run has stored is kept whole even if no reading ever succeeds.
    publisher.snapshots.refresh();
    reader.history.update(|_| ());
    sleep(publisher.args.startup_delay).await;
    loop {
        let (written, next) = match reader.read().await {
            Ok(reading) => {
                tracing::debug!("read {reading:?}");
                reads.succeeded(&format!("recovered: readings from {} are good again", reader.place));
                let written = publisher.publish(&reading).await;
                let expires = publisher.file.as_ref().and_then(LabelFile::expires);
                let until = expires.unwrap_or(SystemTime::now() + interval * 3);
                let widest_links = reader.widest_links(&reading);
                status.read(reading.topology, widest_links, &written, until);
                if written.is_ok() {
                    writes.succeeded("recovered: the labels are written again");
                }
                // An interval longer than the expiry must not let the labels lapse.
                (written, publisher.file.as_ref().and_then(LabelFile::renews))
            }
            Err(failure) if failure.needs_restart => return Err(restart_error(&failure.message)),
            Err(failure) => {
                let message =
                    format!("reading failed, so the labels stay as they are: {}", reader.describe(&failure));
                reads.failed_with(&failure.cause.name(), &message);
                status.failed(&failure);
                (publisher.expire(), publisher.file.as_ref().and_then(LabelFile::expires))
            }
        };
        if let Err(error) = written {
            writes.failed(format!("{error:#}; will retry"));
        }
        state.refresh();
        #[cfg(target_env = "gnu")]
        malloc_trim(0);
        sleep(wait_until(next)).await;
    }
}

#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "the function takes no pointer, and may be called at any time")]
unsafe extern "C" {
    /// Returns freed memory to the kernel. glibc would keep a scrape's buffers, which are a third of the private memory.
    safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
}

struct Publisher<'a> {
    args: &'a Args,
    source: &'static str,
    /// Is `None` when the labels are printed.
    file: Option<LabelFile>,
    snapshots: Store<Snapshot>,
    last: Option<Rendered>,
    logged: Vec<Label>,
    warnings: WarningLog,
    snapshot_warnings: WarningLog,
}

struct Rendered {
    reading: Reading,
    labels: Vec<Label>,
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
                self.warnings.set(reading.warnings(&self.args.xe_links));
                let labels = reading.labels(self.source, &self.args.xe_links)?;
                Rendered { reading: reading.clone(), labels, snapshot: Snapshot::new(reading.snapshot())? }
            }
        };
        let Rendered { labels, snapshot, .. } = self.last.insert(rendered);

        if let Some(file) = &self.file {
            let seen = SystemTime::now();
            self.snapshots.update(|stored| *stored = Some(snapshot.clone()));
            self.snapshot_warnings.set(self.snapshots.contents().warnings());
            if file.is_due(labels, seen) {
                file.write(labels, seen).await?;
            }
        }
        if self.logged != *labels {
            match &self.file {
                Some(file) => tracing::info!("{} holds {}", file.path().display(), labels.iter().join(" ")),
                None => linkmap_daemon::process::print(&labels::render(labels))?,
            }
            self.logged.clone_from(labels);
        }
        Ok(())
    }

    fn expire(&mut self) -> Result<()> {
        if let Some(file) = &self.file
            && file.remove_if_expired(SystemTime::now())?
        {
            tracing::warn!("removed {}: it expired without a good reading", file.path().display());
            self.logged.clear();
        }
        Ok(())
    }
}
