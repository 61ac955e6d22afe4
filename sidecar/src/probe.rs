//! A vendor's library, on a thread of its own in case it hangs.

use std::{thread, time::Duration};

use anyhow::{Context, Result, ensure};
use linkmap::vendor::{
    DriverOutage, Inventory, Probe,
    cambricon::Cambricon,
    nvidia::{APPLICATION_XIDS, Nvidia, Settings},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

use crate::{
    args::{Input, Vendor},
    failure::{Cause, Failure},
    reading::Reading,
};

/// Waking eight sleeping GPUs takes several seconds.
const DEADLINE: Duration = Duration::from_secs(30);

pub struct ProbeThread(mpsc::Sender<oneshot::Sender<Inventory>>);

impl ProbeThread {
    pub fn start(vendor: Vendor, input: &Input) -> Result<Self> {
        ensure!(input.root.is_dir(), "--root {} is not a directory", input.root.display());
        let ignored_xids = input.ignore_xids.clone().unwrap_or(APPLICATION_XIDS.into());
        let settings = Settings {
            root: input.root.clone(),
            library: input.library.clone(),
            ignored_xids,
            quiet: input.recover_after_seconds,
        };
        let (sender, mut requests) = mpsc::channel::<oneshot::Sender<_>>(1);
        let work = move || {
            let mut probe: Box<dyn Probe> = match vendor {
                Vendor::Cambricon => Box::new(Cambricon::new(settings.root, settings.library)),
                _ => Box::new(Nvidia::new(settings)),
            };
            while let Some(reply) = requests.blocking_recv() {
                let _ = reply.send(probe.read());
            }
        };
        thread::Builder::new().spawn(work).context("cannot start a thread")?;
        Ok(Self(sender))
    }

    pub async fn read(&self) -> Result<Reading, Failure> {
        let (reply, answer) = oneshot::channel();
        let ask = async { self.0.send(reply).await.ok().zip(answer.await.ok()) };
        let Ok(Some(((), inventory))) = timeout(DEADLINE, ask).await else {
            return Err(Cause::Timeout.because(format!("no answer within {} s", DEADLINE.as_secs())));
        };
        match inventory {
            // The plugin must withdraw such cards. To the labels, a silent driver is a bad reading.
            Inventory { outage: Some(DriverOutage { cause, needs_restart }), .. } => {
                Err(Failure { needs_restart, ..Cause::Driver.because(cause) })
            }
            Inventory { topology, warnings, .. } => Ok(Reading { topology, xe_links: None, warnings }),
        }
    }
}
