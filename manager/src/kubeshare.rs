//! The manager's end of KubeShare's protocol. Each node has a task of its own, and none holds
//! anything shared while it writes.

mod peers;

use std::{collections::HashMap, convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::core::v1;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use linkmap_api::{
    call,
    kubeshare::{Devices, HEARTBEAT, HELLO, Lines, STALE_AFTER, Table, send},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};

pub use self::peers::Peers;
use crate::{ledger::Node, state::State};

const GPU_INFO: &str = "kubeshare/gpu_info";
const MAX_CONNECTIONS: usize = 10_000;
const GREETING_DEADLINE: Duration = Duration::from_secs(10);
const ANNOTATE_RETRY: Duration = Duration::from_secs(5);

pub async fn serve(listener: TcpListener, state: &Arc<State>, namespace: &str) -> Infallible {
    // Tables from a ledger that is still empty would make every node drop its pods.
    let _ = state.ledger.subscribe().wait_for(|ledger| ledger.is_synced()).await;
    let pods = Api::namespaced(state.client.clone(), namespace);
    linkmap_daemon::status::accept(listener, MAX_CONNECTIONS, |stream, peer| {
        let (state, pods, address) = (state.clone(), pods.clone(), peer.ip().to_canonical());
        async move {
            let Some(_slot) = state.peers().slot(address) else { return };
            let Err(error) = connection(stream, address, &state, &pods).await;
            state.peers().report(address, format!("{error:#}"));
        }
    })
    .await
}

async fn connection(
    mut stream: TcpStream,
    address: IpAddr,
    state: &State,
    pods: &Api<v1::Pod>,
) -> Result<Infallible> {
    let (reader, mut writer) = stream.split();
    let mut lines = Lines::new(reader);
    let greeting = async {
        let node = node_of(&lines.next().await?, address, pods).await?;
        anyhow::Ok((node, Devices::parse(&lines.next().await?)?))
    };
    let (node, devices) = timeout(GREETING_DEADLINE, greeting).await.context("no greeting in time")??;
    tracing::info!("{node} is connected for time shares, with {} cards", devices.0.len());
    tokio::select! {
        ended = converse(&mut lines, &mut writer, state, &node, &devices) => ended.context(node.clone()),
        never = annotate(state, &node, &devices) => match never {},
    }
}

/// Only a pod of the configured namespace may speak for a node, and only for its own.
async fn node_of(hello: &str, address: IpAddr, pods: &Api<v1::Pod>) -> Result<String> {
    let name = hello
        .strip_prefix(HELLO)
        .filter(|name| linkmap::labels::is_domain(name))
        .context("the first line is no hello")?;
    let pod = call(pods.get(name)).await.context("its hello is refused")?;
    let status = pod.status.unwrap_or_default();
    let addresses = status.pod_ips.into_iter().flatten().map(|entry| entry.ip).chain(status.pod_ip);
    ensure!(
        addresses.filter_map(|text| text.parse().ok()).any(|own: IpAddr| own == address),
        "the pod {name} has another address"
    );
    ensure!(!matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")), "the pod {name} has ended");
    pod.spec
        .and_then(|spec| spec.node_name)
        .filter(|node| !node.is_empty())
        .with_context(|| format!("the pod {name} has no node"))
}

async fn annotate(state: &State, node: &str, devices: &Devices) -> Infallible {
    let api = Api::<v1::Node>::all(state.client.clone());
    let patch =
        Patch::Merge(serde_json::json!({"metadata": {"annotations": {GPU_INFO: devices.to_string()}}}));
    let mut outage = linkmap_daemon::log::Outage::default();
    while let Err(error) = call(api.patch(node, &PatchParams::default(), &patch)).await {
        outage.fail(format!("cannot set {GPU_INFO} on {node}: {error:#}; will retry"));
        sleep(ANNOTATE_RETRY).await;
    }
    std::future::pending().await
}

async fn converse(
    lines: &mut Lines<impl AsyncRead + Unpin>,
    writer: &mut (impl AsyncWrite + Unpin),
    state: &State,
    node: &str,
    devices: &Devices,
) -> Result<Infallible> {
    let mut changes = state.peers().connect(node);
    let listen = async {
        loop {
            let line = timeout(STALE_AFTER, lines.next()).await.context("no heartbeat for 60 s")??;
            ensure!(line == HEARTBEAT, "it sent a line that is no heartbeat");
            state.peers().heard(node);
        }
    };
    let tell = async {
        let mut sent = HashMap::new();
        loop {
            let quotas = state.ledger.borrow().node(node).map_or(Some(Vec::new()), Node::quotas);
            for card in devices.0.keys() {
                let Some(quotas) = &quotas else { break };
                let own = quotas.iter().filter(|(on, _)| on == card).map(|(_, quota)| quota.clone());
                let table = Table { card: card.clone(), quotas: own.collect() };
                if sent.get(card) != Some(&table) {
                    send(writer, &table).await?;
                    sent.insert(card, table);
                }
            }
            changes.changed().await.map_err(|_| anyhow!("a newer connection has taken over"))?;
        }
    };
    tokio::select! {
        ended = listen => ended,
        ended = tell => ended,
    }
}

#[cfg(test)]
mod tests {
    use linkmap_api::watch::Change;
    use tokio::{
        io::{AsyncWriteExt, DuplexStream},
        task::JoinHandle,
        time::Instant,
    };

    use super::*;
    use crate::{
        demand::Demand,
        ledger::tests::{MEMORY, bound, memory, pod, state_with, timed},
    };

    fn connect(state: &Arc<State>, buffer: usize) -> (DuplexStream, JoinHandle<String>) {
        let ((ours, theirs), state) = (tokio::io::duplex(buffer), state.clone());
        let server = async move {
            let (reader, mut writer) = tokio::io::split(ours);
            let devices = Devices::parse("b:8192,a:8192,").unwrap();
            converse(&mut Lines::new(reader), &mut writer, &state, "n", &devices)
                .await
                .unwrap_err()
                .to_string()
        };
        (theirs, tokio::spawn(server))
    }

    fn admits_time_shares(state: &State) -> bool {
        let (ledger, pod) = (state.ledger.borrow(), timed(pod("q", MEMORY, 1), "0.1", "1"));
        let placement = state.placer().place(&ledger, "n", &Demand::of(&pod).unwrap()).unwrap();
        state.peers().admits(&ledger, "n", &placement).is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn every_table_is_sent_on_connect_and_then_only_what_changes() {
        let state = state_with([("n", memory())]);
        let mut lines = Lines::new(connect(&state, 4096).0);
        assert_eq!([lines.next().await.unwrap(), lines.next().await.unwrap()], ["a::", "b::"]);

        let mut running = bound(timed(pod("p", MEMORY, 2), "0.25", "1"), "n", "b");
        running.annotations.insert("linkmap/gpu-port".into(), "50051".into());
        state.update(|ledger| ledger.apply_pods(Change::Put(running.clone()), Instant::now()));
        assert_eq!(lines.next().await.unwrap(), "b:ns/p 0.250000 1.000000 2147483648,:ns/p 50051,");
        state.update(|ledger| ledger.apply_pods(Change::Gone(running), Instant::now()));
        assert_eq!(lines.next().await.unwrap(), "b::");
    }

    #[tokio::test(start_paused = true)]
    async fn a_node_is_stale_60_s_after_it_was_last_heard_on_any_connection() {
        let state = state_with([("n", memory())]);
        let (_old, old_end) = connect(&state, 4096);
        sleep(Duration::from_secs(30)).await;
        let (mut new, new_end) = connect(&state, 4096);
        assert_eq!(old_end.await.unwrap(), "a newer connection has taken over");

        sleep(Duration::from_secs(59)).await;
        new.write_all(b"heartbeat!\r\n").await.unwrap();
        sleep(Duration::from_secs(59)).await;
        assert!(admits_time_shares(&state));
        sleep(Duration::from_secs(2)).await;
        assert!(!admits_time_shares(&state));
        assert_eq!(new_end.await.unwrap(), "no heartbeat for 60 s");
    }

    #[tokio::test(start_paused = true)]
    async fn a_node_that_never_reads_is_dropped() {
        let (_deaf, end) = connect(&state_with([("n", memory())]), 1);
        assert_eq!(end.await.unwrap(), "the peer does not read");
    }
}
