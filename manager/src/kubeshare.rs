//! Serves the manager's end of KubeShare's protocol. Each node has a task of its own, and none holds anything
//! shared while it writes.

use std::{collections::HashMap, convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use linkmap_daemon::retry::Retry;
use linkmap_k8s::{
    api::Api,
    kubeshare::{CardList, GPU_INFO, HEARTBEAT, HELLO, LineReader, QuotaTable, STALE_AFTER, send},
    objects::PodObject,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    time::{Instant, sleep, timeout},
};

use crate::{ledger::Node, state::State};

const MAX_CONNECTIONS: usize = 10_000;
const GREETING_DEADLINE: Duration = Duration::from_secs(10);
/// The kubelet reports a pod's address some seconds after the pod has started.
const ADDRESS_DEADLINE: Duration = Duration::from_secs(30);
const ADDRESS_POLL: Duration = Duration::from_secs(1);
/// KubeShare's client exits when its connection ends, so a silent one is kept long after it is stale.
const LONGEST_SILENCE: Duration = Duration::from_secs(3600);

/// Accepts the nodes' connections, once the ledger has caught up.
pub async fn serve(listener: TcpListener, state: &Arc<State>, namespace: &str) -> Infallible {
    // Tables from a ledger that is still empty would make every node drop its pods.
    let _ = state.ledger.subscribe().wait_for(|ledger| ledger.is_synced()).await;
    linkmap_daemon::status::accept(listener, MAX_CONNECTIONS, |stream, peer| {
        let state = state.clone();
        let pods = Api::pods_in(&state.client, namespace);
        let address = peer.ip().to_canonical();
        async move {
            let Some(_slot) = state.clients().slot(address) else { return };
            let Err(error) = connection(stream, address, &state, &pods).await;
            state.clients().report(address, format!("{error:#}"));
        }
    })
    .await
}

async fn connection(mut stream: TcpStream, address: IpAddr, state: &State, pods: &Api) -> Result<Infallible> {
    let (reader, mut writer) = stream.split();
    let mut lines = LineReader::new(reader);
    let mut greeting_line =
        async || timeout(GREETING_DEADLINE, lines.next()).await.context("no greeting in time")?;
    let node = node_of(&greeting_line().await?, address, pods).await?;
    let devices = CardList::parse(&greeting_line().await?)?;
    tracing::info!("{node} is connected for time shares, with {} cards", devices.0.len());
    tokio::select! {
        ended = serve_client(&mut lines, &mut writer, state, &node, &devices) => ended.context(node.clone()),
        never = annotate(state, &node, &devices) => match never {},
    }
}

/// Returns the node for which a client speaks. Only a pod of the configured namespace may, and only for its
/// own node.
async fn node_of(hello: &str, address: IpAddr, pods: &Api) -> Result<String> {
    let name = hello.strip_prefix(HELLO).filter(|name| linkmap::labels::is_domain(name));
    let name = name.context("the first line is no hello")?;
    // KubeShare's client connects as soon as it starts, and never tries again.
    let started = Instant::now();
    loop {
        let pod: PodObject = pods.get(name).await.context("its hello is refused")?;
        let status = pod.status.unwrap_or_default();
        ensure!(!matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")), "the pod {name} has ended");
        let node = pod.spec.and_then(|spec| spec.node_name).filter(|node| !node.is_empty());
        let node = node.with_context(|| format!("the pod {name} has no node"))?;
        let addresses =
            status.pod_ips.into_iter().flatten().filter_map(|entry| entry.ip).chain(status.pod_ip);
        let addresses: Vec<IpAddr> = addresses.filter_map(|text| text.parse().ok()).collect();
        if !addresses.is_empty() {
            ensure!(addresses.contains(&address), "the pod {name} has another address");
            return Ok(node);
        }
        ensure!(started.elapsed() < ADDRESS_DEADLINE, "the pod {name} has no address");
        sleep(ADDRESS_POLL).await;
    }
}

async fn annotate(state: &State, node: &str, devices: &CardList) -> Infallible {
    let api = Api::nodes(&state.client);
    let patch = serde_json::json!({"metadata": {"annotations": {GPU_INFO: devices.to_string()}}});
    let mut retry = Retry::default();
    while let Err(error) = api.patch(node, patch.clone()).await {
        retry.failed(format!("cannot set {GPU_INFO} on {node}: {error:#}; will retry"));
        retry.wait().await;
    }
    std::future::pending().await
}

async fn serve_client(
    lines: &mut LineReader<impl AsyncRead + Unpin>,
    writer: &mut (impl AsyncWrite + Unpin),
    state: &State,
    node: &str,
    devices: &CardList,
) -> Result<Infallible> {
    let (heard, mut changes) = state.clients().connect(node, devices.clone());
    let retry_waiting_pods = || state.waiting().note_changed_nodes(vec![node.to_owned()]);
    retry_waiting_pods();
    let read_heartbeats = async {
        loop {
            let line = timeout(LONGEST_SILENCE, lines.next()).await.context("no heartbeat for an hour")??;
            ensure!(line == HEARTBEAT, "it sent a line that is no heartbeat");
            if heard.send_replace(Instant::now()).elapsed() > STALE_AFTER {
                retry_waiting_pods();
            }
        }
    };
    let send_tables = async {
        let mut sent = HashMap::new();
        loop {
            let quotas = state.ledger.borrow().node(node).map_or(Some(Vec::new()), Node::quotas);
            for card in devices.0.keys() {
                let Some(quotas) = &quotas else { break };
                let on_card = quotas.iter().filter(|(on, _)| on == card).map(|(_, quota)| quota.clone());
                let table = QuotaTable { card: card.clone(), quotas: on_card.collect() };
                if sent.get(card) != Some(&table) {
                    send(writer, &table).await?;
                    sent.insert(card, table);
                }
            }
            changes.changed().await?;
        }
    };
    tokio::select! {
        ended = read_heartbeats => ended,
        ended = send_tables => ended,
    }
}

#[cfg(test)]
mod tests {
    use linkmap_k8s::{pod::Pod, watch::WatchEvent};
    use tokio::{
        io::{AsyncWriteExt, DuplexStream},
        task::JoinHandle,
    };

    use super::*;
    use crate::{
        ledger::tests::{MEMORY, bound, memory, pod, state_with, timed},
        place::Rejection,
        pod_request::PodRequest,
    };

    fn connect(state: &Arc<State>, buffer: usize) -> (DuplexStream, JoinHandle<String>) {
        connect_listing("b:8192,a:8192,", state, buffer)
    }

    fn connect_listing(cards: &str, state: &Arc<State>, buffer: usize) -> (DuplexStream, JoinHandle<String>) {
        let devices = CardList::parse(cards).unwrap();
        let (ours, theirs) = tokio::io::duplex(buffer);
        let state = state.clone();
        let server = async move {
            let (reader, mut writer) = tokio::io::split(ours);
            serve_client(&mut LineReader::new(reader), &mut writer, &state, "n", &devices)
                .await
                .unwrap_err()
                .to_string()
        };
        (theirs, tokio::spawn(server))
    }

    /// Returns the card on which a time share would be placed, or the reason why it waits.
    fn place_time_share(state: &State) -> String {
        let ledger = state.ledger.borrow();
        let pod = timed(pod("q", MEMORY, 1), "0.1", "1");
        let request = PodRequest::of(&pod).unwrap();
        let demands = state.clients().demands(&ledger, "n", &request);
        let placed = demands.and_then(|demands| Ok(state.placer().place(&demands)?.cards().join(",")));
        placed.unwrap_or_else(Rejection::into_reason)
    }

    #[tokio::test(start_paused = true)]
    async fn every_table_is_sent_on_connect_and_then_only_what_changes() {
        let state = state_with([("n", memory())]);
        let mut lines = LineReader::new(connect(&state, 4096).0);
        assert_eq!([lines.next().await.unwrap(), lines.next().await.unwrap()], ["a::", "b::"]);

        let mut running = bound(timed(pod("p", MEMORY, 2), "0.25", "1"), "n", "b");
        running.annotations.insert("linkmap/gpu-port".into(), "50051".into());
        state.update(|ledger| ledger.apply_pods(WatchEvent::Applied(running.clone()), Instant::now()));
        assert_eq!(lines.next().await.unwrap(), "b:ns/p 0.250000 1.000000 2147483648,:ns/p 50051,");
        state.update(|ledger| ledger.apply_pods(WatchEvent::Deleted(running), Instant::now()));
        assert_eq!(lines.next().await.unwrap(), "b::");
    }

    #[tokio::test(start_paused = true)]
    async fn a_node_is_stale_after_60_s_of_silence_and_its_next_heartbeat_revives_it() {
        let state = state_with([("n", memory())]);
        let (mut client, end) = connect(&state, 4096);
        for _ in 0..2 {
            sleep(Duration::from_secs(59)).await;
            assert_eq!((place_time_share(&state), state.clients().connected()), ("a".into(), 1));
            sleep(Duration::from_secs(2)).await;
            assert_eq!(
                place_time_share(&state),
                "neither linkmap-plugin nor KubeShare's client on the node has sent the manager a heartbeat in the last 60 s"
            );
            assert_eq!(state.clients().connected(), 0);
            sleep(Duration::from_secs(600)).await;
            client.write_all(b"heartbeat!\r\n").await.unwrap();
        }
        assert_eq!(end.await.unwrap(), "no heartbeat for an hour");
    }

    #[tokio::test(start_paused = true)]
    async fn two_clients_of_one_node_both_stay_and_both_get_each_table() {
        let state = state_with([("n", memory())]);
        let mut clients = [(); 2].map(|()| LineReader::new(connect_listing("b:1,", &state, 4096).0));
        for client in &mut clients {
            assert_eq!(client.next().await.unwrap(), "b::");
        }
        let mut running = bound(timed(pod("p", MEMORY, 1), "0", "1"), "n", "b");
        running.annotations.insert("linkmap/gpu-port".into(), "50051".into());
        let mut edited = Pod { uid: "edited".into(), name: "edited".into(), ..running.clone() };
        edited.annotations.insert("linkmap/gpu-port".into(), "0".into());
        state.update(|ledger| ledger.apply_pods(WatchEvent::Listed(vec![running, edited]), Instant::now()));
        for client in &mut clients {
            assert_eq!(client.next().await.unwrap(), "b:ns/p 0.000000 1.000000 1073741824,:ns/p 50051,");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_time_share_goes_only_to_a_card_that_a_client_lists() {
        let gemini = memory().replace("\"policy\"", "\"time_shared\":true,\"policy\"");
        let state = state_with([("n", gemini)]);
        let after_a_moment = async || {
            sleep(Duration::from_secs(1)).await;
            place_time_share(&state)
        };
        let unlisted = "no card with room is among those that the node listed for time shares";
        assert_eq!(
            after_a_moment().await,
            "neither linkmap-plugin nor KubeShare's client on the node has sent the manager a heartbeat in the last 60 s"
        );
        let _first = connect_listing("c:1,", &state, 4096);
        assert_eq!(after_a_moment().await, unlisted);
        let second = connect_listing("b:1,", &state, 4096);
        assert_eq!(after_a_moment().await, "b");
        drop(second);
        assert_eq!(after_a_moment().await, unlisted);
    }

    #[tokio::test(start_paused = true)]
    async fn a_node_that_never_reads_is_dropped() {
        let (_deaf, end) = connect(&state_with([("n", memory())]), 1);
        assert_eq!(end.await.unwrap(), "the peer does not read");
    }
}
