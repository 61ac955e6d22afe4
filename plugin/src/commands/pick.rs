//! Implements `linkmap-plugin pick`, which explains one choice.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::{
    history::find_card,
    input::file::InputFile,
    model::{Address, DeviceInfo, Graph, MAX_DEVICES, Policy, Topology, topology::file::TopologyFile},
    pick::{
        Rating, mesh, rate, rate_idle,
        share::{self, UnitCounts},
    },
};

use super::dry_run::node_status;
use crate::args::{Args, Pick};

const REFUSAL: &str = "refused:    under `links: require`, the plugin would fail this pod, since links do not connect its devices\n";

/// The devices to pick from.
struct Devices<'a> {
    /// Names their file or their resource.
    place: String,
    topology: Topology,
    /// Counts each device's units.
    units: Vec<u32>,
    policy: Policy,
    /// Lists the cards of a file that would not be offered whole.
    partitioned: Vec<usize>,
    /// Has the histories in which other names are looked up, if the devices are this node's.
    features_dir: Option<&'a Path>,
}

impl Devices<'_> {
    /// Reads a name, which stands for `default` units, or `NAME=UNITS`. It returns each device's position and the units.
    fn find(&self, text: &str, default: u32) -> Result<Vec<(usize, u32)>> {
        let devices = &self.topology.devices;
        let (mut found, mut units) = (self.named(text.trim())?, default);
        if found.is_empty()
            && let Some((name, count)) = text.trim().rsplit_once('=')
            && let Ok(count) = count.parse()
        {
            (found, units) = (self.named(name)?, count);
        }
        let ids = || devices.iter().take(MAX_DEVICES).map(|device| &device.id).join(", ");
        ensure!(!found.is_empty(), "{} has no device {text:?}; it has {}", self.place, ids());
        // One of this node's own may have failed or been cordoned since the pick that is replayed.
        ensure!(
            found.iter().all(|&at| devices[at].healthy) || self.features_dir.is_some(),
            "{text:?} is unhealthy"
        );
        Ok(found.into_iter().map(|at| (at, self.units[at].min(units))).collect())
    }

    /// Lists the positions of the device that has this name, or of the parts of the card that has it.
    fn named(&self, name: &str) -> Result<Vec<usize>> {
        let name = name.strip_prefix(&format!("{}/", self.place)).unwrap_or(name);
        let found = positions(&self.topology, name);
        match self.features_dir.filter(|_| found.is_empty()) {
            Some(directory) => {
                Ok(find_card(directory, name)?.map_or(found, |card| positions(&self.topology, &card)))
            }
            None => Ok(found),
        }
    }

    /// Lists the devices that are free on an idle node.
    fn offered(&self) -> impl Iterator<Item = usize> {
        self.topology
            .devices
            .iter()
            .positions(|device| device.healthy)
            .filter(|at| !self.partitioned.contains(at))
    }

    /// Counts each device's units as the flags state them.
    fn counts(&self, args: &Pick) -> Result<Vec<UnitCounts>> {
        let mut counts = vec![UnitCounts::default(); self.units.len()];
        if args.free.is_none() {
            self.offered().for_each(|at| counts[at].free = self.units[at]);
        }
        for text in args.free.iter().flatten() {
            self.find(text, u32::MAX)?.into_iter().for_each(|(at, units)| counts[at].free = units);
        }
        for text in &args.must {
            self.find(text, 1)?.into_iter().for_each(|(at, units)| counts[at].taken = units);
        }
        for (card, units) in counts.iter_mut().zip(&self.units) {
            card.free = card.free.saturating_sub(card.taken);
            card.used = units - card.free - card.taken;
        }
        Ok(counts)
    }
}

/// Finds a device by its id, or else the devices on a card by the card's id or PCI address.
fn positions(topology: &Topology, name: &str) -> Vec<usize> {
    let address = Address::from_typed(name);
    let ways: [&dyn Fn(&DeviceInfo) -> bool; 3] =
        [&|device| device.id == name, &|device| device.id.eq_ignore_ascii_case(name), &|device| {
            let card = device.partition_of.as_ref().or(device.tile_of.as_ref());
            card.is_some_and(|card| card.eq_ignore_ascii_case(name))
                || address.is_some() && device.pci == address
        }];
    let mut found = ways.iter().map(|is_named| topology.devices.iter().positions(is_named).collect_vec());
    found.find(|found| !found.is_empty()).unwrap_or_default()
}

pub async fn run(flags: &Args, args: &Pick) -> Result<()> {
    let devices = match &args.from {
        Some(path) => of_file(path)?,
        None => of_this_node(flags, args.resource.as_deref()).await?,
    };
    let Pick { size, require_links, .. } = *args;
    let topology = &devices.topology;
    let graph = Graph::new(topology);
    let mut counts = devices.counts(args)?;
    let taken = |counts: &[UnitCounts]| counts.iter().map(|card| card.taken).sum::<u32>();
    let need =
        size.checked_sub(taken(&counts)).with_context(|| format!("--must names more than {size} devices"))?;
    share::take(&graph, devices.policy, &mut counts, need, require_links);
    ensure!(taken(&counts) == size || !devices.policy.is_one_card(), "no one card has {size} units free");
    ensure!(taken(&counts) == size, "{size} devices are wanted, but only {} are free", taken(&counts));

    let picked = share::taken_cards(&counts);
    let rest = counts.iter().positions(|card| card.free > 0).collect_vec();
    let offered = devices.offered().collect_vec();
    let ids = |set: &[usize]| set.iter().map(|&at| topology.devices[at].id.as_str()).collect_vec();
    let Rating { width, lanes, .. } = rate(&graph, &picked);
    let Rating { width: best_width, lanes: best_lanes, .. } =
        rate_idle(&graph, &offered, picked.len(), require_links);
    let connected = graph.is_connected(&picked);
    let refused = require_links && !connected;
    let rest_lanes = graph.lanes_within(&rest);
    let rest_mesh = mesh::largest(&graph, &rest).size;
    linkmap_daemon::process::print(&if args.json {
        let free = serde_json::json!({"devices": ids(&rest), "lanes": rest_lanes, "mesh_size": rest_mesh});
        let all = serde_json::json!({
            "devices": ids(&picked),
            "width": width,
            "best_width": best_width,
            "lanes": lanes,
            "best_lanes": best_lanes,
            "connected": connected,
            "refused": refused,
            "free": free,
        });
        format!("{all:#}\n")
    } else {
        format!(
            "pick:       {}\nlanes:      {lanes} ({best_lanes} on an idle node)\n\
             width:      {width} ({best_width} on an idle node)\nconnected:  {}\n{}\
             stays free: {} (lanes: {rest_lanes}, mesh size: {rest_mesh})\n",
            ids(&picked).join(","),
            if connected { "yes" } else { "no" },
            if refused { REFUSAL } else { "" },
            if rest.is_empty() { "nothing".into() } else { ids(&rest).join(",") },
        )
    })
}

/// Returns the devices of one of this node's resources.
async fn of_this_node<'a>(flags: &'a Args, resource: Option<&str>) -> Result<Devices<'a>> {
    let status = node_status(flags).await?;
    let names = status.cards.iter().map(|card| card.resource.as_str()).dedup().collect_vec();
    ensure!(!names.is_empty(), "this node offers nothing; give a topology file or a matrix with --from");
    let name = resource.or(names.iter().copied().exactly_one().ok()).filter(|name| names.contains(name));
    let name = name.with_context(|| format!("give --resource one of this node's: {}", names.join(", ")))?;
    let cards = status.cards.iter().filter(|card| card.resource == name).collect_vec();
    let units = cards.iter().map(|card| card.shares.total).collect();
    Ok(Devices {
        place: name.to_owned(),
        topology: status.topology(name),
        units,
        policy: cards[0].policy,
        partitioned: Vec::new(),
        features_dir: Some(&flags.features_dir),
    })
}

fn of_file(path: &Path) -> Result<Devices<'static>> {
    let file = InputFile::open(path)?;
    let TopologyFile { topology, warnings } = file.topology()?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let partitioned = file.partitioned_cards(&topology)?;
    for id in partitioned.iter().map(|&at| &topology.devices[at].id) {
        tracing::warn!(
            "{id} is partitioned and would not be offered whole, so it is free only if --free names it"
        );
    }
    let units = vec![1; topology.devices.len()];
    Ok(Devices {
        place: path.display().to_string(),
        topology,
        units,
        policy: Policy::Spread,
        partitioned,
        features_dir: None,
    })
}
