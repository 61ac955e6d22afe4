//! Implements `linkmap-plugin status`, which says who holds what.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use linkmap::{
    history::Snapshot,
    host::Host,
    model::Access,
    report::{
        printable_json,
        status::{Card, Status, WITHOUT_PODS},
    },
    source::{Source, intel},
    state::{Place, StateDir},
};
use linkmap_daemon::process::print;

use super::dry_run::node_status;
use crate::{
    api_server,
    args::Args,
    holders::{CgroupReader, Liveness},
    inventory::cordons::{Cordon, CordonRecord},
    report::node_status::{CardStatus, NodeStatus},
};

pub async fn run(args: &Args, as_json: bool) -> Result<()> {
    let status = describe(args).await?;
    print(&if as_json { printable_json(&status)? } else { status.to_text() })
}

pub async fn describe(args: &Args) -> Result<Status> {
    let mut status = node_status(args).await?;
    if !status.knows_pods {
        let pods = Arc::new(api_server::list_pods().await);
        if pods.is_synced() {
            let cgroups = CgroupReader::default().read(&Host::new(&args.root)?);
            status.add_pods(&Liveness { pods, cgroups });
        } else {
            status.warnings.push(WITHOUT_PODS.into());
        }
    }
    let state = StateDir::new(&args.features_dir, Access::ReadOnly);
    status.warnings.extend(stale_links(&status, &state));
    let store = state.open::<CordonRecord>(Place::Cordons);
    let stored = store.contents();
    let cordons = stored.records.values().map(|record| record.cordon.clone()).collect_vec();
    let reasons: HashSet<_> = status.cards.iter().flat_map(|card| &card.reason).collect();
    status.warnings.retain(|warning| !reasons.iter().any(|reason| warning.ends_with(*reason)));
    status.warnings.extend(status.not_offered.values().cloned());
    for (name, CordonRecord { cordon, .. }) in &stored.records {
        if !status.cards.iter().any(|card| cordon.target.covers(&card.identity)) {
            let address = cordon.pci.map(|address| format!(" at {address}")).unwrap_or_default();
            status.warnings.push(format!(
                "the card that was {}{address} is not offered, and stays cordoned {} ({})",
                cordon.id,
                cordon.status().describe(),
                store.path(name).display()
            ));
        }
    }
    status.warnings = status.warnings.into_iter().chain(stored.warnings()).unique().collect();
    let with_cordon = |CardStatus { card, identity, .. }| {
        let cordon = cordons.iter().find(|cordon| card.cordoned && cordon.target.covers(&identity));
        Card { cordon: cordon.map(Cordon::status), ..card }
    };
    let NodeStatus { cards, knows_pods, warnings, .. } = status;
    Ok(Status { cards: cards.into_iter().map(with_cordon).collect(), knows_pods, warnings })
}

/// Gives the age of Intel's links, if the sidecar from which they come has not renewed them.
fn stale_links(status: &NodeStatus, state: &StateDir) -> Option<String> {
    let source = intel::Settings::INFO.name;
    let age = state.open::<Snapshot>(Place::Snapshot { source }).stale_age(source)?;
    let age = humantime::format_duration(Duration::from_mins(age.as_secs() / 60));
    let note = format!("Intel's links and port faults are {age} old; check the sidecar and xpumanager");
    status.cards.iter().any(|card| card.source == source).then_some(note)
}
