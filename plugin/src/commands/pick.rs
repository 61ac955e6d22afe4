//! Implements `linkmap-plugin pick`, which explains one choice.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use linkmap::{
    graph::Graph,
    mesh,
    pick::{Request, pick},
    topology::{
        Topology,
        file::{TopologyFile, is_topology_file},
        matrix::Matrix,
    },
};

use crate::args::Pick;

pub fn run(args: &Pick) -> Result<()> {
    let topology = read(&args.from)?;
    let position = |id: &String| {
        let at = topology
            .position(id.trim())
            .or_else(|| topology.devices.iter().position(|device| device.id.eq_ignore_ascii_case(id.trim())))
            .with_context(|| format!("{} has no device {id:?}", args.from.display()))?;
        ensure!(topology.devices[at].healthy, "{id:?} is unhealthy");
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
