//! Implements `linkmap-plugin pick`, which explains one choice.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::{
    graph::Graph,
    mesh,
    pick::{Request, pick},
    topology::{
        MAX_DEVICES, Topology,
        file::{TopologyFile, is_topology_file},
        matrix::Matrix,
    },
};

use super::dry_run::node_status;
use crate::args::{Args, Pick};

pub async fn run(flags: &Args, args: &Pick) -> Result<()> {
    let (place, topology) = match &args.from {
        Some(path) => (path.display().to_string(), read(path)?),
        None => of_this_node(flags, args.resource.as_deref()).await?,
    };
    let position = |id: &String| {
        let at = topology
            .position(id.trim())
            .or_else(|| topology.devices.iter().position(|device| device.id.eq_ignore_ascii_case(id.trim())))
            .with_context(|| {
                format!(
                    "{place} has no device {id:?}; it has {}",
                    topology.devices.iter().take(MAX_DEVICES).map(|device| &device.id).join(", ")
                )
            })?;
        // A card of this node may have failed or been cordoned since the pick that is replayed.
        ensure!(topology.devices[at].healthy || args.from.is_none(), "{id:?} is unhealthy");
        Ok(at)
    };
    let healthy = topology.devices.iter().positions(|device| device.healthy).collect_vec();
    let must: Vec<_> = args.must.iter().map(position).try_collect()?;
    let free =
        args.free.as_ref().map_or(Ok(healthy.clone()), |ids| ids.iter().map(position).try_collect())?;

    let (graph, size) = (Graph::new(&topology), usize::from(args.size));
    let request = Request { free: &free, must_include: &must, size, require_links: args.require_links };
    let picked = pick(&graph, request);
    ensure!(picked.len() >= size, "{size} devices are wanted, but only {} are free", picked.len());
    ensure!(picked.len() == size, "--must names more than {size} devices");

    let rest = free.iter().copied().filter(|at| !picked.contains(at)).sorted().dedup().collect_vec();
    let ids = |set: &[usize]| set.iter().map(|&at| topology.devices[at].id.as_str()).collect_vec();
    let (lanes, connected) = (graph.lanes_within(&picked), graph.is_connected(&picked));
    let best = graph.lanes_within(&pick(&graph, Request { free: &healthy, must_include: &[], ..request }));
    let (rest_lanes, rest_mesh) = (graph.lanes_within(&rest), mesh::largest(&graph, &rest).size);
    linkmap_daemon::process::print(&if args.json {
        let free = serde_json::json!({"devices": ids(&rest), "lanes": rest_lanes, "mesh_size": rest_mesh});
        let all = serde_json::json!({"devices": ids(&picked), "lanes": lanes, "best_lanes": best, "connected": connected, "free": free});
        format!("{all:#}\n")
    } else {
        format!(
            "pick:       {}\nlanes:      {lanes} ({best} on an idle node)\nconnected:  {}\n\
             stays free: {} (lanes: {rest_lanes}, mesh size: {rest_mesh})\n",
            ids(&picked).join(","),
            if connected { "yes" } else { "no" },
            if rest.is_empty() { "nothing".into() } else { ids(&rest).join(",") },
        )
    })
}

/// Returns the name and the topology of one of this node's resources.
async fn of_this_node(flags: &Args, resource: Option<&str>) -> Result<(String, Topology)> {
    let status = node_status(flags).await?;
    let names = status.cards.iter().map(|card| card.resource.as_str()).dedup().collect_vec();
    ensure!(!names.is_empty(), "this node offers nothing; give a topology file or a matrix with --from");
    let name = resource.or(names.iter().copied().exactly_one().ok()).filter(|name| names.contains(name));
    let name = name.with_context(|| format!("give --resource one of this node's: {}", names.join(", ")))?;
    Ok((name.to_owned(), status.topology(name)))
}

/// Reads a topology file, or the matrix of a vendor's tool.
fn read(path: &Path) -> Result<Topology> {
    let text = linkmap::text::read(path)?;
    if is_topology_file(path, &text) {
        let TopologyFile { topology, warnings } = Topology::parse_from(path, &text)?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        return Ok(topology);
    }
    let matrix = Matrix::find(&text).with_context(|| path.display().to_string())?;
    matrix.map(|matrix| matrix.topology).with_context(|| {
        format!(
            "{}: this is text of no known kind; expected a topology file, or what `nvidia-smi topo -m` or `xpu-smi topology -m` prints",
            path.display()
        )
    })
}
