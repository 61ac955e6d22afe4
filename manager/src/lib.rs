//! Implements a scheduler extender that places pods by links and by share. Nothing else depends on it. The
//! crate is internal, and promises no API.

mod bind;
mod expected_binds;
pub mod extender;
mod kubeshare;
mod kubeshare_clients;
pub mod ledger;
mod nominations;
pub mod place;
pub mod pod_request;
mod preempt;
mod retry;
mod stale_nominations;
pub mod state;
mod waiting;

use std::{
    future::pending,
    net::SocketAddr,
    process::ExitCode,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use clap::Parser;
use linkmap_daemon::{
    flags::{self, Common},
    log, status,
};
use linkmap_k8s::{
    api::Api,
    watch::{WatchEvent, watch},
};
use tokio::time::Instant;

use crate::state::State;

const WITHOUT_WATCH: &str = "no pod is placed";
const WITHOUT_BUDGETS: &str = "preemption goes on, and may break a budget that it could have kept";

/// A scheduler extender that places pods by links and by share.
#[derive(Debug, Parser)]
#[command(version)]
struct Args {
    /// Serve /filter, /prioritize, /preempt and /bind here. Whoever can reach it can place pods
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8888", value_parser = flags::address)]
    extender_listen: SocketAddr,
    /// Serve KubeShare's node protocol here, such as :9797
    #[arg(long, value_name = "ADDR", value_parser = flags::address)]
    kubeshare_listen: Option<SocketAddr>,
    /// The namespace of the pods that may speak that protocol
    #[arg(long, value_name = "NAME", default_value = "kube-system", value_parser = namespace)]
    namespace: String,
    /// Do not prefer the fullest of nodes that would give a pod equal links
    #[arg(long)]
    no_pack: bool,
    #[command(flatten)]
    common: Common,
}

fn namespace(text: &str) -> Result<String, String> {
    let is_valid = linkmap::labels::is_domain(text) && !text.contains('.');
    is_valid.then(|| text.to_owned()).ok_or("expected a namespace, such as kube-system".into())
}

pub fn main() -> ExitCode {
    let args: Args = flags::parse();
    log::init(args.common.log_format, args.common.verbosity);
    linkmap_daemon::process::run(async {
        tokio::select! {
            biased;
            () = linkmap_daemon::process::stop_signal()? => Ok(()),
            result = run(&args) => result,
        }
    })
}

async fn run(args: &Args) -> Result<()> {
    let client = linkmap_k8s::client::connect().await?;
    let state =
        Arc::new(State::new(client.clone(), args.kubeshare_listen.is_some()).with_packing(!args.no_pack));
    let health = status::serve(args.common.listen, state.clone()).await?;
    let extender = axum::serve(status::bind(args.extender_listen).await?, extender::router(state.clone()));
    let kubeshare_listener = match args.kubeshare_listen {
        Some(address) => Some(status::bind(address).await?),
        None => None,
    };
    let version = env!("CARGO_PKG_VERSION");
    tracing::info!("linkmap-manager {version} serves the scheduler on {}", args.extender_listen);

    let time_shares = async {
        let Some(listener) = kubeshare_listener else { return pending().await };
        kubeshare::serve(listener, &state, &args.namespace).await
    };
    let warn = |messages: Vec<String>| messages.iter().for_each(|message| tracing::warn!("{message}"));
    let expire = || warn(state.update(|ledger| ledger.expire(Instant::now())));
    let expiry = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            expire();
        }
    };
    // A list can bring annotations that expired long ago, and no request may see those.
    let pods = |change| {
        let is_list = matches!(change, WatchEvent::Listed(_));
        state.update(|ledger| ledger.apply_pods(change, Instant::now()));
        is_list.then(expire);
    };
    let nodes = |change| {
        let is_list = matches!(change, WatchEvent::Listed(_));
        warn(state.update(|ledger| ledger.apply_nodes(change, Instant::now(), SystemTime::now())));
        is_list.then(expire);
    };
    let budgets = |change| state.update(|ledger| ledger.budgets.apply(change));
    tokio::select! {
        served = extender => served.context("the extender stopped"),
        never = watch(Api::pods(&client), "status.phase!=Succeeded,status.phase!=Failed", WITHOUT_WATCH, pods) => match never {},
        never = watch(Api::nodes(&client), "", WITHOUT_WATCH, nodes) => match never {},
        never = watch(Api::disruption_budgets(&client), "", WITHOUT_BUDGETS, budgets) => match never {},
        never = stale_nominations::clear(&state) => match never {},
        never = retry::run(&state) => match never {},
        Err(error) = health => Err(error),
        never = time_shares => match never {},
        never = expiry => never,
    }
}
