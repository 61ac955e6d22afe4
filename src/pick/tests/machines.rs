//! Tries the picker on the wirings of known machines.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::*;
use crate::host::read_topology;

fn samples() -> Option<PathBuf> {
    std::env::var_os("LINKMAP_SAMPLES").map(Into::into)
}

/// Reads a topology file. Some samples list the two tiles of each card as devices, without saying so.
fn machine(path: &Path) -> Topology {
    let mut topology = read_topology(path).unwrap().topology;
    for (at, device) in topology.devices.iter_mut().enumerate() {
        device.tile_of = path.to_str().unwrap().ends_with("-tiles.json").then(|| (at / 2).to_string());
    }
    topology
}

#[test]
fn six_cards_of_a_cube_mesh_have_no_thin_end() {
    let graph = fixture("cube-mesh");
    let picked = pick_from_all(&graph, 6);
    let [first, best] = [&[0, 1, 2, 3, 4, 5][..], &picked].map(|set| rate(&graph, set));
    assert_eq!([(first.lanes, first.width), (best.lanes, best.width)], [(14, 3), (14, 4)], "{picked:?}");
}

/// Returns the mean share of an idle node's width that jobs of several devices get, in percent.
fn churn_score(graph: &Graph, trace: &str, choose: impl Fn(&[usize], usize) -> Vec<usize>) -> f64 {
    let mut free = (0..graph.size()).collect_vec();
    let mut jobs = HashMap::new();
    let mut best = HashMap::new();
    let mut shares = Vec::new();
    for line in trace.lines().take(3000) {
        let Some((job, size)) = line[1..].split_once(' ') else {
            free.extend(jobs.remove(&line[1..]).into_iter().flatten());
            continue;
        };
        let size = size.parse().unwrap();
        let picked = choose(&free, size);
        let ideal = *best.entry(size).or_insert_with(|| rate(graph, &pick_from_all(graph, size)).bandwidth);
        shares.extend((ideal > 0).then(|| rate(graph, &picked).bandwidth as f64 / ideal as f64));
        free.retain(|device| !picked.contains(device));
        jobs.insert(job, picked);
    }
    100.0 * shares.iter().sum::<f64>() / shares.len() as f64
}

#[test]
fn as_jobs_come_and_go_they_get_more_width_than_the_first_free_devices_have() {
    let testdata = Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata");
    for folder in [testdata].into_iter().chain(samples()) {
        let read = |name: &str| fs::read_to_string(folder.join("churn").join(name)).unwrap();
        for row in serde_json::from_str::<Vec<serde_json::Value>>(&read("baseline.json")).unwrap() {
            let graph =
                Graph::new(&machine(&folder.join("topologies").join(row["topology"].as_str().unwrap())));
            let trace = read(row["trace"].as_str().unwrap());
            let picked = churn_score(&graph, &trace, |free, size| {
                pick(&graph, Request { free, size, ..Request::default() })
            });
            let first =
                churn_score(&graph, &trace, |free, size| free.iter().copied().sorted().take(size).collect());
            println!("{} {} {picked:.2} {first:.2}", row["topology"], row["trace"]);
            assert!(picked >= first, "{picked:.2} against {first:.2} for {row}");
            assert!(
                row["width"].as_f64().is_none_or(|pinned| (picked - pinned).abs() <= 0.01),
                "{picked:.2} for {row}"
            );
        }
    }
}

/// The samples give the bandwidth that NCCL or RCCL plans for each set of a machine's cards.
#[test]
fn on_machines_of_up_to_eight_cards_nearly_every_pick_has_the_best_planned_bandwidth() {
    let Some(folder) = samples().map(|samples| samples.join("bandwidth")) else { return };
    let mut shares = Vec::new();
    for name in crate::host::list_directory(&folder).unwrap() {
        let Some(stem) = name.strip_suffix(".bandwidth.json") else { continue };
        let topology = machine(&folder.join(format!("{stem}.json")));
        let planned: HashMap<String, f64> =
            serde_json::from_slice(&fs::read(folder.join(&name)).unwrap()).unwrap();
        let bandwidth = |set: Vec<usize>| planned[&set.iter().map(|&at| &topology.devices[at].id).join(",")];
        let graph = Graph::new(&topology);
        for free in (0..graph.size()).filter(|_| graph.size() <= 8).powerset() {
            for size in 2..free.len() {
                let best = free.iter().copied().combinations(size).map(bandwidth).fold(0.0, f64::max);
                shares.push(
                    bandwidth(pick(&graph, Request { free: &free, size, ..Request::default() })) / best,
                );
            }
        }
    }
    let near_the_best = shares.iter().filter(|&&share| share >= 0.95).count() as f64 / shares.len() as f64;
    assert!(near_the_best >= 0.985, "{near_the_best} of {} picks", shares.len());
}
