//! Checks the log line and the metric that explain each allocation.

use itertools::Itertools;
use linkmap_tests::{
    amd::Machine,
    assert_contains,
    http::{free_address, get},
    intel::four_max_1100,
    process::{Process, fails},
    write,
};
use serde_json::json;

use crate::{ACCEL, Rig, file_rule};

/// Allocates as the kubelet does, and returns the log line.
fn admit(rig: &Rig, plugin: &Process, resource: &str, available: &str, size: i32) -> String {
    rig.kubelet.allocate(resource, &rig.kubelet.prefer(resource, available, "", size)).unwrap();
    last_grant(plugin)
}

fn last_grant(plugin: &Process) -> String {
    plugin.log().rsplit_once(" gave ").unwrap().1.lines().next().unwrap().to_owned()
}

#[test]
fn each_pick_of_several_cards_is_rated_against_an_idle_node() {
    let (rig, address) = (Rig::new(), free_address());
    let plugin = Process::start(rig.command(&file_rule("")).args(["--listen", &address]));
    assert_eq!(
        admit(&rig, &plugin, ACCEL, "gpu3 gpu0 gpu1", 2),
        format!(
            "2 of {ACCEL}, on gpu0,gpu1, with 4 lanes (24 on an idle node) and width 4 (24 on an idle node); \
             to replay it: pick --resource {ACCEL} --size 2 --free gpu0,gpu1,gpu3"
        )
    );
    assert_contains(
        admit(&rig, &plugin, ACCEL, "gpu1 gpu2", 2),
        "which links do not connect, with 0 lanes (24 on",
    );
    assert_contains(admit(&rig, &plugin, ACCEL, "", 2), "on gpu2,gpu3, with 24 lanes (24 on");
    admit(&rig, &plugin, ACCEL, "", 1);

    // An idle node would not give a cordoned card either, and an Allocate that follows no question had no choice.
    rig.run("cordon gpu3");
    rig.kubelet.expect(ACCEL, "gpu0 gpu1 gpu2 !gpu3");
    rig.kubelet.allocate(ACCEL, "gpu0 gpu1").unwrap();
    assert!(last_grant(&plugin).ends_with(&format!(
        "(4 on an idle node); to replay it: pick --resource {ACCEL} --size 2 --free gpu0,gpu1"
    )));
    for (links, count) in [("full", 2), ("reduced", 1), ("none", 1)] {
        let series = format!(
            "linkmap_multi_card_allocations_total{{resource=\"{ACCEL}\",links=\"{links}\"}} {count}\n"
        );
        assert_contains(get(&address, "/metrics").1, &series);
    }
}

#[test]
fn partitions_on_more_cards_than_an_idle_node_needs_count_as_reduced() {
    const GPU: &str = "amd.com/gpu";
    let (rig, address) = (Rig::new(), free_address());
    Machine::mi300x(&rig.root(), &["QPX"; 3]);
    let plugin = Process::start(rig.command("source: amd").args(["--listen", &address]));
    let listed = rig.kubelet.wait_for_list(GPU).devices;
    let half_of_each = listed.iter().step_by(2).map(|device| &device.id).join(" ");
    for (free, width, links) in [("", 1, "full"), (&half_of_each, 2, "reduced")] {
        assert_contains(admit(&rig, &plugin, GPU, free, 6), &format!("width {width} (1 on an idle node)"));
        assert_contains(get(&address, "/metrics").1, &format!("links=\"{links}\"}} 1\n"));
    }
}

#[test]
fn the_logged_flags_replay_any_pick_under_the_plugins_own_ids() {
    let (rig, gpus) = (Rig::new(), four_max_1100());
    gpus.iter().for_each(|gpu| gpu.plug(&rig.root()));
    rig.edit_topology(|topology| {
        (0..4).for_each(|at| topology["devices"][at]["pci"] = json!(gpus[at].address))
    });
    write(rig.path("features/.linkmap/intel.json"), linkmap_tests::read(rig.path("topology.json")));
    let (plugin, mut rng) =
        (rig.start(&format!("source: intel}}, {{{}", file_rule(""))), fastrand::Rng::with_seed(1));
    for _ in 0..12 {
        let free = rng.choose_multiple(["card3-0", "card4-0", "card10-0", "card1-0"], 3).join(" ");
        let line = admit(&rig, &plugin, "gpu.intel.com/i915", &free, rng.i32(1..=2));
        let replayed = rig.run(line.split_once("to replay it: ").unwrap().1);
        let words: Vec<_> = replayed.split_whitespace().collect();
        assert_contains(&line, &format!("on {}, ", words[1]));
        assert_contains(&line, &format!("width {} {} on an idle node", words[10], words[11]));
        assert_contains(&line, &format!("with {} lanes {} on an idle node", words[3], words[4]));
    }
    assert_contains(fails(rig.bare().args(["pick", "--size=1"])), "gpu.intel.com/i915, example.com/accel");
}

#[test]
fn the_logged_flags_replay_any_pick_of_shares() {
    let mut rng = fastrand::Rng::with_seed(1);
    for share in ["replicas: 3", "replicas: 3, policy: pack", "memory: 2Gi"] {
        let rig = Rig::new();
        let plugin = rig.start(&file_rule(&format!("share: {{{share}}}")));
        let ids: Vec<_> =
            rig.kubelet.wait_for_list(ACCEL).devices.into_iter().map(|device| device.id).collect();
        for _ in 0..8 {
            let line =
                admit(&rig, &plugin, ACCEL, &rng.choose_multiple(ids.clone(), 9).join(" "), rng.i32(1..=3));
            let replayed = rig.run(line.split_once("to replay it: ").unwrap().1);
            assert_contains(&line, &format!("on {}, ", replayed.split_whitespace().nth(1).unwrap()));
        }
    }
}
