//! The running plugin: keeps one endpoint for each resource that the config and the hardware call for.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use linkmap::vendor::restart_error;
use linkmap_daemon::log::WarningLog;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::{Notify, watch},
    task::{AbortHandle, JoinSet},
};

use crate::{
    args::Args,
    cluster,
    config::{Config, Rule},
    kubelet::{checkpoint, directory, endpoint},
    limit,
    plan::Plan,
    resource::Resource,
    shared::Shared,
    time_shares,
    worker::{self, Worker},
};

/// Long enough for files to be read and refused before anything is registered. Not longer, since
/// a pod that arrives before its resource fails.
const FIRST_SCANS: Duration = Duration::from_millis(500);
/// A slower source's first scan can still refuse the config until this.
const STARTING: Duration = Duration::from_secs(30);
const RELOAD_SCANS: Duration = Duration::from_secs(10);
const HANG_CHECK: Duration = Duration::from_secs(10);

pub async fn run(args: &Args) -> Result<()> {
    let stop = linkmap_daemon::process::stop_signal()?;
    let hangup = signal(SignalKind::hangup()).context("cannot handle SIGHUP")?;
    let shared = Arc::new(Shared::new(args)?);
    let server = linkmap_daemon::status::serve(args.common.listen, shared.clone()).await?;
    tracing::info!("linkmap-plugin {} is starting", env!("CARGO_PKG_VERSION"));

    let mut supervisor = Supervisor::new(args, shared.clone());
    let result = tokio::select! {
        () = stop => Ok(()),
        Err(error) = supervisor.run(hangup) => Err(error),
        Err(error) = server => Err(error),
        never = directory::watch(&shared.plugin_dir, &shared.directory) => match never {},
        never = checkpoint::follow(&shared) => match never {},
        never = limit::sweep::run(&shared) => match never {},
        never = cluster::run(&shared, Duration::from_secs(args.expiry)) => match never {},
        never = time_shares::run(args.manager.as_deref(), &shared) => match never {},
    };
    // Dropping an endpoint removes its socket.
    supervisor.tasks.shutdown().await;
    result
}

struct Supervisor<'a> {
    args: &'a Args,
    shared: Arc<Shared>,
    news: Arc<Notify>,
    workers: Vec<Arc<Worker>>,
    is_implicit: bool,
    endpoints: HashMap<String, (watch::Sender<Arc<Resource>>, AbortHandle)>,
    tasks: JoinSet<Infallible>,
    warnings: WarningLog,
}

impl<'a> Supervisor<'a> {
    fn new(args: &'a Args, shared: Arc<Shared>) -> Self {
        let (news, workers, endpoints, tasks, warnings) = Default::default();
        Self { args, shared, news, workers, is_implicit: false, endpoints, tasks, warnings }
    }

    async fn run(&mut self, mut hangup: Signal) -> Result<Infallible> {
        self.load(FIRST_SCANS).await?;
        let mut starting = Some(Instant::now()).filter(|_| self.unscanned() > 0);
        let mut checkpoint = self.shared.checkpoint.subscribe();
        loop {
            let unscanned = self.unscanned();
            let plan = Plan::new(&self.workers, self.is_implicit, &self.shared.resources.borrow());
            if starting.is_some() {
                ensure!(plan.faults.is_empty(), "{}", plan.faults.join("; "));
            }
            starting = starting.filter(|time| unscanned > 0 && time.elapsed() < STARTING);
            self.check_drivers(unscanned == 0 && plan.resources.is_empty())?;
            self.apply(plan);
            self.shared.status.unscanned.set(unscanned as i64);

            tokio::select! {
                () = self.news.notified() => {}
                _ = checkpoint.changed() => {}
                () = tokio::time::sleep(HANG_CHECK) => {}
                _ = hangup.recv() => match self.load(RELOAD_SCANS).await {
                    Ok(()) => tracing::info!("reloaded the config"),
                    Err(error) => tracing::error!("the old config stays in force: {error:#}"),
                },
                Some(Err(ended)) = self.tasks.join_next() => {
                    if !ended.is_cancelled() {
                        bail!("a resource's task failed: {ended}");
                    }
                }
            }
        }
    }

    fn unscanned(&self) -> usize {
        self.workers.iter().filter(|worker| !worker.has_reported()).count()
    }

    /// Reports which sources' drivers answer, and fails if the process must be restarted for one.
    fn check_drivers(&self, serves_nothing: bool) -> Result<()> {
        let mut sources = BTreeMap::new();
        for worker in &self.workers {
            let (outage, has_worked) = (worker.outage(), worker.has_found_devices());
            // A source that is broken from the start would keep the others in a crash loop.
            if let Some(outage) = outage.as_ref().filter(|outage| outage.needs_restart)
                && (has_worked || serves_nothing)
            {
                return Err(restart_error(&outage.cause));
            }
            // Without a config, a missing driver only means that the node has no such cards.
            if has_worked || !self.is_implicit {
                let cause: &mut Option<_> = sources.entry(worker.rule.source.name()).or_default();
                *cause = cause.take().or(outage.map(|outage| outage.cause));
            }
        }
        self.shared.status.sources.send_replace(sources);
        Ok(())
    }

    /// Takes up the config, unless it or what it would offer is faulty.
    async fn load(&mut self, patience: Duration) -> Result<()> {
        let config = Config::load(self.args.config.as_deref())?;
        // An unchanged rule keeps its worker, and with it what is known of its cards' health.
        let worker = |rule: &Rule| match self.workers.iter().find(|worker| *worker.rule == *rule) {
            Some(worker) => Ok(worker.clone()),
            None => Worker::start(rule, &self.shared.host, &self.news).map(Arc::new),
        };
        let workers = config.rules.iter().map(worker).collect::<Result<Vec<_>>>()?;
        worker::first_reports(&workers, patience).await;

        let plan = Plan::new(&workers, config.is_implicit, &self.shared.resources.borrow());
        let file = self.args.config.as_ref().map(|path| format!("{}: ", path.display())).unwrap_or_default();
        ensure!(plan.faults.is_empty(), "{file}{}", plan.faults.join("; "));
        self.shared
            .wants_pods
            .send_replace(self.args.watch_pods || config.rules.iter().any(|rule| rule.assigned_by.is_some()));
        (self.workers, self.is_implicit) = (workers, config.is_implicit);
        Ok(())
    }

    fn apply(&mut self, mut plan: Plan) {
        if let Ok(checkpoint) = &*self.shared.checkpoint.borrow() {
            let pods = self.shared.pods.borrow();
            let may_yield = |name: &str| self.is_implicit && !self.endpoints.contains_key(name);
            plan.heed(checkpoint, may_yield, |pod| !pods.synced || pods.is_alive(pod));
        }
        let Plan { resources, faults, warnings, .. } = plan;
        self.shared.status.faults.set(faults.len() as i64);
        self.warnings.set(
            faults
                .into_iter()
                .map(|fault| format!("{fault}; the last good state stays in force"))
                .chain(warnings),
        );

        for (name, (_, task)) in
            self.endpoints.extract_if(|name, _| resources.iter().all(|resource| resource.name() != name))
        {
            tracing::info!("{name} is no longer offered");
            task.abort();
        }
        for resource in &resources {
            match self.endpoints.get(resource.name()) {
                Some((sender, _)) if Arc::ptr_eq(&sender.borrow(), resource) => {}
                Some((sender, _)) => log_health(&sender.send_replace(resource.clone()), resource),
                None => {
                    let (sender, receiver) = watch::channel(resource.clone());
                    let task = self.tasks.spawn(endpoint::run(receiver, self.shared.clone()));
                    self.endpoints.insert(resource.name().to_owned(), (sender, task));
                }
            }
        }
        let is_same =
            self.shared.resources.borrow().iter().map(Arc::as_ptr).eq(resources.iter().map(Arc::as_ptr));
        if !is_same {
            self.shared.resources.send_replace(resources);
        }
    }
}

fn log_health(before: &Resource, now: &Resource) {
    for device in now.pool.cards.iter().map(|card| &card.device) {
        if before
            .pool
            .cards
            .iter()
            .all(|old| (&old.device.id, old.device.healthy) != (&device.id, device.healthy))
        {
            tracing::info!(
                "{} of {} is {}",
                device.id,
                now.name(),
                if device.healthy { "healthy" } else { "unhealthy" }
            );
        }
    }
}
