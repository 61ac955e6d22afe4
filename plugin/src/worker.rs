//! One thread for each rule, so that a source that hangs holds up nothing else.

use std::{
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use linkmap::vendor::DriverOutage;
use tokio::sync::{Notify, watch};

use crate::{
    config::Rule,
    host::Host,
    limit,
    source::{self, Pool, Scan, Stamps},
};

const TICK: Duration = Duration::from_millis(250);
const TICKS_PER_POLL: u32 = 4;
const TICKS_PER_SCAN: u32 = 20;
const HUNG_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// The last good one.
    pub scan: Option<Arc<Scan>>,
    /// Why the latest failed.
    pub error: Option<String>,
}

/// Its thread ends when it is dropped.
pub struct Worker {
    pub rule: Arc<Rule>,
    report: watch::Receiver<Report>,
    last_tick: watch::Receiver<Instant>,
    _stop: mpsc::Sender<()>,
}

impl Worker {
    pub fn start(rule: &Rule, host: &Host, news: &Arc<Notify>) -> Result<Self> {
        let (reports, report) = watch::channel(Report::default());
        let (ticks, last_tick) = watch::channel(Instant::now());
        let (stop, stopped) = mpsc::channel();
        let worker = Self { rule: Arc::new(rule.clone()), report, last_tick, _stop: stop };
        let (rule, host, news) = (worker.rule.clone(), host.clone(), news.clone());

        let work = move || {
            let mut source = source::open(rule.clone(), host.clone());
            let mut was_prompted = false;
            loop {
                let (mut stamps, last) = (Stamps::default(), reports.borrow().clone());
                let next = match source.scan(&mut stamps) {
                    Ok(mut scan) => {
                        scan.warnings.extend(
                            limit::check_runtime(rule.share.limit, &host)
                                .err()
                                .map(|error| error.to_string()),
                        );
                        remember_vanished(
                            &mut scan.pools,
                            last.scan.as_ref().map_or(&[], |scan| &scan.pools),
                        );
                        Report { scan: Some(Arc::new(scan)), error: None }
                    }
                    Err(error) => Report { scan: last.scan.clone(), error: Some(format!("{error:#}")) },
                };
                if next != last {
                    reports.send_replace(next);
                    news.notify_one();
                }
                // File times are coarse, so a second change can hide behind the first: look once more.
                for tick in 1..=if std::mem::take(&mut was_prompted) { 1 } else { TICKS_PER_SCAN } {
                    ticks.send_replace(Instant::now());
                    if stopped.recv_timeout(TICK) != Err(RecvTimeoutError::Timeout) {
                        return;
                    }
                    was_prompted = stamps.changed();
                    if was_prompted || tick % TICKS_PER_POLL == 0 && source.has_news() {
                        break;
                    }
                }
            }
        };
        std::thread::Builder::new()
            .name(worker.rule.source.name().into())
            .spawn(work)
            .context("cannot start a thread")?;
        Ok(worker)
    }

    pub fn report(&self) -> Report {
        self.report.borrow().clone()
    }

    pub fn has_reported(&self) -> bool {
        *self.report.borrow() != Report::default()
    }

    pub fn is_hung(&self) -> bool {
        self.last_tick.borrow().elapsed() > HUNG_AFTER
    }

    /// Says whether its source has ever found a device.
    pub fn has_found_devices(&self) -> bool {
        self.report().scan.is_some_and(|scan| !scan.pools.is_empty())
    }

    /// Says why its source's driver does not answer, or nothing if it does.
    pub fn outage(&self) -> Option<DriverOutage> {
        let waiting = |cause: &str| Some(DriverOutage { cause: cause.into(), needs_restart: false });
        if self.is_hung() {
            waiting("a call to the driver hangs")
        } else if !self.has_reported() {
            waiting("its first scan has not ended")
        } else {
            self.report().scan?.outage.clone()
        }
    }
}

/// Waits until each has reported once, or `patience` is over.
pub async fn first_reports(workers: &[Arc<Worker>], patience: Duration) {
    let all = async {
        for worker in workers {
            let _ = worker.report.clone().wait_for(|report| *report != Report::default()).await;
        }
    };
    let _ = tokio::time::timeout(patience, all).await;
}

/// The kubelet shows a device that is dropped from the list as healthy to the pod that holds it.
/// So what has gone stays, as unhealthy. A pool that never had a card is not offered.
fn remember_vanished(pools: &mut Vec<Pool>, before: &[Pool]) {
    for old in before {
        let at = pools.iter().position(|pool| pool.name == old.name).unwrap_or_else(|| {
            pools.push(Pool { cards: Vec::new(), ..old.clone() });
            pools.len() - 1
        });
        let cards = &mut pools[at].cards;
        for old in &old.cards {
            if let Some(card) = cards.iter_mut().find(|card| card.device.id == old.device.id) {
                let is_gone =
                    |old: &&source::Function| card.functions.iter().all(|function| function.id != old.id);
                let gone: Vec<_> = old.functions.iter().filter(is_gone).cloned().collect();
                card.functions
                    .extend(gone.into_iter().map(|function| source::Function { healthy: false, ..function }));
            } else {
                let mut gone = old.clone();
                gone.device.healthy = false;
                cards.push(gone);
            }
        }
    }
    pools.retain(|pool| !pool.cards.is_empty());
}
