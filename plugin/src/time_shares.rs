//! Speaks the node's end of KubeShare's protocol, in which the manager sends each card's time shares.

mod files;

use std::{
    collections::HashMap,
    convert::Infallible,
    env,
    future::pending,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use linkmap::host::Host;
use linkmap_daemon::retry::Retry;
use linkmap_k8s::kubeshare::{self, CardList, HEARTBEAT, HEARTBEAT_PERIOD, HELLO, LineReader, QuotaTable};
use tokio::{
    net::TcpStream,
    sync::watch,
    task::spawn_blocking,
    time::{interval, timeout},
};

use crate::{inventory::Inventory, prepare::gemini};

/// A connection that has lasted this long counts as a success.
const STEADY: Duration = Duration::from_secs(8);
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);

/// Stays connected to the `manager`, if there is one, and keeps Gemini's files current.
pub async fn run(
    manager: Option<&str>,
    mut inventory: watch::Receiver<Arc<Inventory>>,
    host: &Host,
) -> Infallible {
    let Some(manager) = manager else { return pending().await };
    let (tables, latest_tables) = watch::channel(HashMap::new());
    let stay_connected = async {
        let mut retry = Retry::default();
        loop {
            let started = Instant::now();
            let Err(error) = receive_tables(manager, &mut inventory, host, &tables, &mut retry).await;
            retry.failed(format!("no time shares from {manager}: {error:#}; the last ones stay in force"));
            if started.elapsed() > STEADY {
                retry.reset_delay();
            }
            retry.wait().await;
        }
    };
    tokio::select! {
        never = stay_connected => never,
        never = files::keep_current(host, latest_tables) => never,
    }
}

/// Lists the cards that are shared by memory.
fn shared_cards(inventory: &Inventory) -> CardList {
    let mut cards = CardList::default();
    for resource in &inventory.resources {
        for device in resource.devices.iter().filter(|device| kubeshare::is_card_id(&device.info.id)) {
            let is_offered = resource.allocation.memory().is_some() && resource.units_of(device) > 0;
            let mib = resource.memory_mib(device).filter(|_| is_offered);
            cards.0.extend(mib.map(|mib| (device.info.id.clone(), mib)));
        }
    }
    cards
}

/// Runs one connection until it fails.
async fn receive_tables(
    manager: &str,
    inventory: &mut watch::Receiver<Arc<Inventory>>,
    host: &Host,
    tables: &watch::Sender<HashMap<String, QuotaTable>>,
    retry: &mut Retry,
) -> Result<Infallible> {
    let is_known =
        |inventory: &Arc<Inventory>| inventory.is_complete || !shared_cards(inventory).0.is_empty();
    let cards = shared_cards(&*inventory.wait_for(is_known).await?);
    let name = env::var("POD_NAME").or_else(|_| env::var("HOSTNAME")).ok().context("POD_NAME is not set")?;
    ensure!(linkmap::labels::is_domain(&name), "{name:?} is not a pod's name; set POD_NAME");

    let mut stream = timeout(CONNECT_DEADLINE, TcpStream::connect(manager)).await.context("timed out")??;
    // Where Gemini runs in another pod, that pod writes its own address.
    let given = env::var("KUBESHARE_SCHEDULER_IP").ok();
    if given.is_some() || !host.has(gemini::ADDRESS) {
        let address = given.unwrap_or(stream.local_addr()?.ip().to_string());
        let host = host.clone();
        spawn_blocking(move || files::write(&host, gemini::ADDRESS, &format!("{address}\n"))).await??;
    }
    let (reader, mut writer) = stream.split();
    kubeshare::send(&mut writer, format!("{HELLO}{name}\n{cards}")).await?;

    let mut lines = LineReader::new(reader);
    let mut heartbeat = interval(HEARTBEAT_PERIOD);
    loop {
        tokio::select! {
            _ = heartbeat.tick() => kubeshare::send(&mut writer, HEARTBEAT).await?,
            _ = inventory.changed() => if shared_cards(&inventory.borrow()) != cards {
                bail!("the node's cards have changed");
            },
            line = lines.next() => match QuotaTable::parse(&line?) {
                Ok(table) if cards.0.contains_key(&table.card) => {
                    retry.log_recovery(&format!("recovered: time shares come from {manager} again"));
                    tables.send_modify(|tables| drop(tables.insert(table.card.clone(), table)));
                }
                Ok(_) => retry.failed(format!("{manager} sent a table for a card that is not ours; it is ignored")),
                Err(error) => retry.failed(format!("{manager} sent a malformed line, which is ignored: {error}")),
            },
        }
    }
}
