//! `evaluate`, and what the other commands refuse before they reach a cluster.

use std::process::Command;

use linkmap_tests::{
    assert_contains,
    process::{fails, isolated, succeeds},
    read, read_json, repository, sample_sets, testdata, write,
};
use serde_json::{Value, json};

/// Makes the command, which runs in `testdata` and finds no kubectl.
fn linkmap(words: &str) -> Command {
    let mut command = isolated(env!("CARGO_BIN_EXE_kubectl-linkmap"));
    command.env("PATH", testdata("no-drivers")).current_dir(testdata("")).args(words.split_whitespace());
    command
}

fn evaluate(words: &str) -> Value {
    succeeds(&mut linkmap(&format!("evaluate -o json {words}"))).parse().unwrap()
}

#[test]
fn the_benchmarks_fleet_gives_the_figures_in_the_manual() {
    let page = read(repository().join("docs/performance.md"));
    let command =
        page.lines().find_map(|line| line.trim().strip_prefix("kubectl linkmap evaluate ")).unwrap();
    let outcomes = evaluate(&command.replace("testdata/", ""))["with"].take();
    let table = page.split_once("| On mixed nodes |").unwrap().1;
    for (key, row) in [
        ("counts", "counts alone"),
        ("plugin", "the plugin"),
        ("ranking", "ranking"),
        ("manager", "the manager"),
    ] {
        let at_70 = table
            .lines()
            .find(|line| line.starts_with(&format!("| {row} |")))
            .unwrap()
            .split('|')
            .nth(3)
            .unwrap();
        let figure = |name: &str| outcomes[key][name].as_f64().unwrap();
        assert_eq!(
            at_70.trim(),
            format!("{:.1} / {:.1}", figure("percent_of_best"), figure("percent_unconnected")),
            "{row}"
        );
    }
}

#[test]
fn the_readme_and_the_first_guide_show_what_their_commands_print() {
    for page in ["README.md", "docs/first-job.md"] {
        let text = read(repository().join(page));
        let (words, after) =
            text.split_once("\nkubectl linkmap evaluate ").unwrap().1.split_once("\n```\n").unwrap();
        let shown = after.lines().filter(|line| !line.is_empty()).map_while(|line| line.strip_prefix("    "));
        let shown: Vec<&str> = shown.collect();
        assert!(shown.len() >= 5, "{page} shows no table");
        let printed = succeeds(linkmap(&format!("evaluate {words}")).current_dir(repository()));
        // The pages explain the columns in their own words, and leave that paragraph out.
        assert_eq!(printed.lines().filter(|line| shown.contains(line)).collect::<Vec<_>>(), shown, "{page}");
    }
}

#[test]
fn it_says_when_there_is_nothing_to_gain() {
    for (words, why) in [
        ("fleet/switch.json:20", "whoever chooses their cards"),
        ("fleet/unlinked.json:20", "whoever chooses their cards"),
        ("fleet/pairs.json:5 --jobs 8", "whoever chooses their cards"),
        ("fleet/pairs.json:5 --jobs 1", "every job takes one card"),
        ("pasted/nvidia-x4-ring.txt --jobs 2", "NVIDIA's own plugin goes by links too"),
    ] {
        let text = succeeds(&mut linkmap(&format!("evaluate {words}")));
        assert!(text.contains("\nNothing to gain: ") && text.contains(why), "{words}: {text}");
    }
    assert_contains(succeeds(&mut linkmap("evaluate fleet/switch.json:20")), "try --jobs 1,2,4,8");
    let packed = evaluate("fleet/switch.json:20 --jobs 1,2,4,8");
    assert_eq!(packed["worth_it"], true);
    assert_contains(packed["verdict"].as_str().unwrap(), "Ranking lowers the jobs that wait from ");
}

#[test]
fn jobs_that_take_whole_nodes_get_their_exact_widths_at_any_load() {
    for load in ["1", "70%", "100"] {
        let all = evaluate(&format!("xpum/max1550-x2.prom:3 --jobs 2 --load {load}"));
        assert_eq!((&all["nodes"], &all["cards"]), (&json!(3), &json!(6)));
        for outcome in all["with"].as_object().unwrap().values() {
            assert_eq!(
                (&outcome["percent_of_best"], &outcome["percent_waited"]),
                (&json!(100.0), &json!(0.0))
            );
        }
    }
    let ring = evaluate("pasted/nvidia-x4-ring.txt:2 --jobs 4");
    assert_eq!(ring["with"]["counts"]["widths"], json!({"4": 2.0}));
    // No job gets a card that is in MIG mode.
    assert_eq!(evaluate("pasted/nvidia-x4-mig-card.txt")["jobs"], json!([1, 2]));
}

#[test]
fn each_pasted_matrix_is_evaluated_or_refused_as_show_does_it() {
    for directory in sample_sets("pasted") {
        for (name, case) in read_json(directory.join("expected.json")).as_object().unwrap() {
            let output = linkmap("evaluate --jobs 1").arg(directory.join(name)).output().unwrap();
            let is_read = case["links"].is_array()
                && ["nvidia-smi", "xpu-smi"].contains(&case["tool"].as_str().unwrap());
            assert_eq!(output.status.code(), Some(if is_read { 0 } else { 1 }), "{name}: {output:?}");
        }
    }
}

#[test]
fn a_mistake_is_refused_with_its_cause() {
    let directory = tempfile::tempdir().unwrap();
    let node = |name: &str, devices: Value| {
        write(directory.path().join(name), json!({"version": 1, "devices": devices}).to_string());
        directory.path().join(name).display().to_string()
    };
    let with_colon = node("a:7", json!([{"id": "a"}]));
    assert_eq!(evaluate(&format!("{with_colon} {with_colon}:2"))["nodes"], 3);
    let dead = node("dead", json!([{"id": "a", "healthy": false}]));
    let large = node("large", (0..33).map(|card| json!({"id": card.to_string()})).collect());
    for (words, cause) in [
        ("evaluate missing.txt:3", "cannot read missing.txt"),
        ("evaluate fleet/pairs.json:0", "does not end in a number of nodes"),
        ("evaluate fleet/pairs.json:x", "does not end in a number of nodes"),
        ("evaluate fleet/pairs.json:600 fleet/meshes.json:600", "limit of 1000 nodes"),
        ("evaluate fleet/pairs.json --jobs 2,16", "a job of 16 cards fits on no node"),
        ("evaluate fleet/pairs.json --jobs 0", "--jobs"),
        ("evaluate fleet/pairs.json --load 0.7", "such as 70"),
        ("evaluate pasted/nvidia-x4-ring.txt xpum/max1550-x2.prom", "nvidia and intel"),
        (&format!("evaluate {dead}"), "no card that can be used"),
        (&format!("evaluate {large}"), "limit of 32 cards"),
        ("status a/../b", "expected a name"),
        ("status a -n b?c", "expected a name"),
        ("nodes --context other", "cannot run kubectl; put it on the PATH"),
    ] {
        assert_contains(fails(&mut linkmap(words)), cause);
    }
}
