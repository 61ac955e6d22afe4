//! Bodies with known answers, served over HTTP.

use std::collections::BTreeMap;

use itertools::Itertools;
use linkmap_tests::{
    http::{Exporter, Reply},
    process::{fails, succeeds},
    read_json, sample_sets,
};
use serde_json::Value;

use crate::once;

fn strings(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item.as_str().unwrap()).collect()
}

fn xe_links(output: &str) -> Vec<&str> {
    output.lines().filter(|line| line.contains("/xe-links")).collect()
}

/// The numeric labels, by brute force over what the node really has.
fn expected_facts(truth: &Value) -> Vec<String> {
    let card = |tile: &Value| tile.as_str().unwrap().split('.').next().unwrap().parse::<usize>().unwrap();
    let mut lanes = BTreeMap::new();
    for link in truth["links"].as_array().unwrap() {
        let (a, b) = (card(&link["a"]), card(&link["b"]));
        for pair in [(a, b), (b, a)] {
            *lanes.entry(pair).or_insert(0) += link["lanes"].as_u64().unwrap();
        }
    }
    let count = truth["devices"].as_array().unwrap().len();
    let narrowest = |set: &[usize]| {
        set.iter().tuple_combinations().map(|(&a, &b)| lanes.get(&(a, b)).copied().unwrap_or(0)).min()
    };
    let meshes = (0..count).powerset().filter(|set| narrowest(set) != Some(0));
    let (size, width) = meshes.map(|set| (set.len(), narrowest(&set).unwrap_or(0))).max().unwrap();
    let reach = |from| {
        let grow = |set: Vec<usize>, _| {
            (0..count).filter(|b| set.iter().any(|a| a == b || lanes.contains_key(&(*a, *b)))).collect()
        };
        (0..count).fold(vec![from], grow).len()
    };
    let (group, tiles) = ((0..count).map(reach).max().unwrap(), &truth["devices"][0]["tiles"]);
    let facts = format!("count={count} mesh-size={size} mesh-lanes={width} group-size={group} tiles={tiles}");
    facts.split(' ').map(|fact| format!("linkmap.feature.node.kubernetes.io/intel.{fact}")).collect()
}

#[test]
fn each_body_gives_its_links_and_numbers() {
    for directory in sample_sets("xpum") {
        for case in read_json(directory.join("expected.json")).as_array().unwrap() {
            let name = case["file"].as_str().unwrap();
            let body = Reply::status(
                case["status"].as_u64().unwrap() as u16,
                std::fs::read(directory.join(name)).unwrap(),
            );
            let exporter = Exporter::start(body.clone());
            let mut command = once(exporter.port);
            command.args(strings(&case["args"]));
            if case["complete"] == false {
                exporter.reply([body.clone(), body, Reply::status(503, "")]);
                fails(&mut command);
                continue;
            }
            let output = succeeds(&mut command);
            assert_eq!(exporter.requests().len(), 1, "{name}");
            assert_eq!(xe_links(&output), strings(&case["sorted"]), "{name}");
            for fact in expected_facts(&case["truth"]) {
                assert!(output.lines().contains(&*fact), "{name}: no {fact} in\n{output}");
            }
            let is_degraded =
                ["-port", "uncorrectable", "max1100-x4-dead-link"].iter().any(|fault| name.contains(fault));
            assert!(output.contains(&format!("intel.degraded={is_degraded}\n")), "{name}");
        }
    }
}

#[test]
fn partial_matrices_give_what_intels_sidecar_gives() {
    for directory in sample_sets("xpum") {
        let file = ["partial-cases.json", "upstream-cases.json"]
            .map(|name| directory.join(name))
            .into_iter()
            .find(|file| file.exists());
        for case in read_json(file.unwrap()).as_array().unwrap() {
            let body = case["body"].as_str().unwrap();
            let mut command = once(Exporter::start(Reply::ok(body)).port);
            command.args(strings(&case["args"]));
            if body.contains("xpum_topology_link{") {
                assert_eq!(xe_links(&succeeds(&mut command)), strings(&case["sorted"]), "{}", case["name"]);
            } else {
                fails(&mut command);
            }
        }
    }
}
