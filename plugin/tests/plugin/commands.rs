use linkmap_tests::{
    assert_contains,
    intel::{Gpu, four_max_1100},
    process::{fails, succeeds},
    read, read_json, testdata, write,
};
use serde_json::{Value, json};

use crate::{Rig, check, file_rule};

#[test]
fn check_lists_what_is_offered_and_skipped_and_a_rule_that_matches_nothing_is_a_warning() {
    let rig = Rig::new();
    four_max_1100()
        .into_iter()
        .chain([Gpu { vendor: "0x1a03", ..Gpu::new(4, 0) }])
        .for_each(|gpu| gpu.plug(&rig.root()));
    let config =
        "resources: [{source: intel, share: {replicas: 2}}, {source: dev, name: a.b/c, match: typo}]";
    let output = succeeds(rig.configured(config).arg("check"));
    for line in [
        "gpu.intel.com/i915 (source intel; 2 replicas, spread; ids: 8; links: 0)\n",
        "  card3-0 to card3-1  healthy  0000:19:00.0  NUMA 0  Intel(R) Data Center GPU Max 1100  /dev/dri/card3 /dev/dri/renderD157\n",
        "skipped: resources[0] (intel): card0: its vendor, 0x1a03, is not Intel\n",
        "warning: resources[1] (dev) matches nothing\n",
    ] {
        assert_contains(&output, line);
    }
    assert_eq!(rig.kubelet.names(), [""; 0]);
    linkmap_tests::process::Process::start(&mut rig.configured(config))
        .wait_for_log("resources[1] (dev) matches nothing");
}

#[test]
fn pick_explains_its_choice() {
    let rig = Rig::new();
    let pick = |args: &str| {
        let mut command = rig.bare();
        command.args(["pick", "--from"]).arg(testdata("topologies/bridged-pairs.json")).args(args.split(' '));
        command
    };
    let text = "pick:       gpu0,gpu1\nlanes:      4 (24 on an idle node)\nwidth:      4 (24 on an idle node)\n\
                connected:  yes\nstays free: gpu3 (lanes: 0, mesh size: 1)\n";
    assert_eq!(succeeds(&mut pick("--size 2 --free gpu3,gpu1,gpu0")), text);
    let picked: Value = serde_json::from_str(&succeeds(&mut pick("--size 3 --must gpu1 --json"))).unwrap();
    assert_eq!(
        [&picked["devices"], &picked["lanes"], &picked["connected"]],
        [&json!(["gpu1", "gpu2", "gpu3"]), &json!(24), &json!(false)]
    );
    let unlinked = |flag: &str| succeeds(&mut pick(&format!("--size 2 --free gpu1,gpu2 {flag}")));
    assert_contains(unlinked("--require-links"), "connected:  no\nrefused:    under `links: require`");
    assert!(!succeeds(&mut pick("--size 2 --require-links")).contains("refused"));
    for (flags, refused) in [("--json", false), ("--json --require-links", true)] {
        let picked: Value = serde_json::from_str(&unlinked(flags)).unwrap();
        assert_eq!(
            json!(["width", "best_width", "refused"].map(|key| &picked[key])),
            json!([0, 24, refused])
        );
    }
    assert_contains(fails(&mut pick("--size 1 -from=other")), "--from is given twice");
    assert_contains(fails(&mut pick("--size 5")), "only 4 are free");
    assert_contains(fails(&mut pick("--size 1 --free gpu9")), "no device \"gpu9\"");
}

#[test]
fn check_warns_of_more_units_on_a_card_than_a_pods_status_should_list() {
    let rig = Rig::new();
    let warnings = |unit| {
        check(&mut rig.command(&file_rule(&format!("share: {{memory: {unit}}}"))))["warnings"].to_string()
    };
    assert_eq!(warnings("256Mi"), "[]");
    assert_contains(warnings("1Mi"), "has 8192 units on one device");
}

#[test]
fn check_warns_that_required_links_fail_pods_unless_the_manager_places_them() {
    let rig = Rig::new();
    let warnings = |settings| check(&mut rig.command(&file_rule(settings)))["warnings"].to_string();
    assert_contains(warnings("links: require"), "To wait instead, use the manager");
    assert_eq!(warnings("links: require, assigned-by: linkmap"), "[]");
}

#[test]
fn check_refuses_more_ids_on_a_node_than_fit_in_memory() {
    let rig = Rig::new();
    (10..31).for_each(|number| rig.touch(&format!("/dev/node{number}")));
    let error = fails(rig.configured("- {devicematch: ^node, nummaxdevices: 50000}").arg("check"));
    assert_contains(error, "with smarter-devices/node30, the node would be over the limit of 1048576 ids");
}

#[test]
fn pick_reads_a_pasted_matrix_and_names_other_text_for_what_it_is() {
    let rig = Rig::new();
    let pick = |file: &str| {
        let mut command = rig.bare();
        command.args(["pick", "--size=2", "--must=GPU3", "--from"]).arg(testdata(file));
        command
    };
    assert_contains(
        succeeds(&mut pick("pasted/nvidia-x4-prompt-nics-crlf.txt")),
        "gpu0,gpu3\nlanes:      4 ",
    );
    assert_contains(succeeds(&mut pick("pasted/nvidia-x4-numa-lists-wrapped.txt")), "gpu2,gpu3\n");
    let warnings = pick("pasted/nvidia-x4-mig-card.txt").output().unwrap().stderr;
    assert_contains(String::from_utf8(warnings).unwrap(), "the row of GPU2 denies the links");
    assert_contains(fails(&mut pick("pasted/nvidia-x4-cut.txt")), "the row of GPU2 is cut");
    assert_contains(fails(&mut pick("pasted/rocm-x2.txt")), "give no link widths");
    assert_contains(fails(&mut pick("vendors/smarter/board.yaml")), "text of no known kind");
}

#[test]
fn pick_reads_an_exporters_body_and_what_show_prints() {
    let rig = Rig::new();
    let pick = |text: String| {
        write(rig.path("input"), text);
        let mut command = rig.bare();
        command.args(["pick", "--size=2", "--from"]).arg(rig.path("input"));
        command
    };
    let body = read(testdata("xpum/max1100-x4-failed-port.prom"));
    let topology = read_json(testdata("topologies/bridged-pairs.json"));
    let shown = json!({"source": "intel", "topology": topology, "labels": {}});
    let without_a_row = body.replacen("\nxpum_topology_link{", "\n#", 1);
    for text in [body.clone(), without_a_row, shown.to_string()] {
        assert_contains(succeeds(&mut pick(text)), "gpu2,gpu3\nlanes:      24 ");
    }
    let cut = body.split_once("remote_device_id").unwrap().0;
    assert_contains(fails(&mut pick(cut.into())), "input: the body is cut");
}

#[test]
fn pick_leaves_out_a_card_in_mig_mode_and_says_what_a_file_does_not_know() {
    let rig = Rig::new();
    let pick = |text: &str, flags: &[&str]| {
        write(rig.path("input"), text);
        let mut command = rig.bare();
        command.args(["pick", "--from"]).arg(rig.path("input")).args(flags);
        command
    };
    let devices = json!([{"id": "gpu0"}, {"id": "gpu1", "partitions": 2}, {"id": "gpu2"}]);
    let topology = json!({"version": 1, "devices": devices, "links": [{"a": "gpu0", "b": "gpu2"}]});
    let shown =
        json!({"source": "nvidia", "topology": topology, "labels": {"a/nvidia.count": "2"}}).to_string();
    for text in [&shown, "GPU0 GPU1 GPU2\nGPU0 X NV4 NV4\nGPU1 SYS X SYS\nGPU2 NV4 NV4 X"] {
        assert!(!succeeds(&mut pick(text, &["--size=1"])).contains("gpu1"));
        assert_contains(fails(&mut pick(text, &["--size=3"])), "gpu1 is partitioned");
        assert_contains(succeeds(&mut pick(text, &["--size=1", "--free=gpu1"])), "gpu1");
    }
    assert_contains(fails(&mut pick(&shown, &["--size=3"])), "had not reported all links");
    succeeds(&mut pick(&topology.to_string(), &["--size=3"]));
}
