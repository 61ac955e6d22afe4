//! Checks the Events that the plugin creates.

use itertools::Itertools;
use linkmap_tests::{
    api_server::ApiServer, assert_contains, intel::Gpu, process::Process, undated, vendor::Driver, wait_for,
    wait_for_text, wait_until, write,
};
use serde_json::{Value, json};

use crate::{ACCEL, Rig, add_pod, file_rule};

fn start(rig: &Rig, api: &ApiServer, rule: &str) -> Process {
    Process::start(rig.command(rule).arg("--watch-pods").env("NODE_NAME", "n").envs(api.env()))
}

/// Follows the Events that the API server has been given.
struct Told<'a> {
    api: &'a ApiServer,
    seen: usize,
}

impl<'a> Told<'a> {
    fn new(api: &'a ApiServer) -> Self {
        Self { api, seen: 0 }
    }

    /// Waits for the next Events, which must be these.
    #[track_caller]
    fn expect(&mut self, events: &[&str]) {
        assert_eq!(wait_for_events(self.api, self.seen + events.len())[self.seen..], *events);
        self.seen += events.len();
    }
}

/// Waits for requests to create this many Events, and returns each as a line.
#[track_caller]
pub fn wait_for_events(api: &ApiServer, count: usize) -> Vec<String> {
    let line = |event: &Value| {
        let object = &event["involvedObject"];
        [&object["kind"], &object["uid"], &event["reason"], &event["message"]]
            .map(|text| text.as_str().unwrap())
            .map(undated)
            .join(" ")
    };
    wait_for(
        || {
            api.requests("POST events")
                .iter()
                .unique_by(|event| &event["metadata"]["name"])
                .map(line)
                .collect_vec()
        },
        |events| events.len() >= count,
    )
}

#[test]
fn the_node_and_the_holders_are_told_of_each_problem_and_its_end_once() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    ["linked", "unlinked"].iter().for_each(|name| add_pod(&api, name));
    rig.checkpoint(&[
        ["linked", "main", ACCEL, "gpu2::0 gpu3::0"],
        ["unlinked", "main", ACCEL, "gpu1::0 gpu2::1"],
        ["ended", "main", ACCEL, "gpu0::0 gpu3::1"],
    ]);
    let rule = file_rule("share: {replicas: 2}");
    let plugin = start(&rig, &api, &rule);
    let mut told = Told::new(&api);
    told.expect(&["Pod unlinked UnlinkedCards the container main has gpu1,gpu2 of example.com/accel, which links do not connect, so they exchange data over PCIe"]);
    for (key, value, state) in [("healthy", false, "CardFailed"), ("degraded", true, "CardDegraded")] {
        rig.edit_topology(|topology| topology["devices"][3][key] = value.into());
        let cause =
            format!("{}: the topology file says so", if value { "is degraded" } else { "has failed" });
        told.expect(&[
            &format!("Node n {state} gpu3 of example.com/accel {cause}"),
            &format!("Pod linked {state} gpu3 of example.com/accel, which this pod holds, {cause}"),
        ]);
        rig.edit_topology(|_| {});
        told.expect(&[
            "Node n CardRecovered gpu3 of example.com/accel has recovered",
            "Pod linked CardRecovered gpu3 of example.com/accel, which this pod holds, has recovered",
        ]);
    }
    let narrow = || rig.edit_topology(|topology| topology["links"][0]["lanes"] = 1.into());
    narrow();
    let narrowed = ["Node n", "Pod unlinked"].map(|object| format!("{object} LinkNarrowed a link of example.com/accel has narrowed: gpu0 to gpu1 has 1 lane, down from 4"));
    told.expect(&[&narrowed[0], &narrowed[1]]);

    drop(plugin);
    let requests = api.requests("POST events").len();
    let restarted = start(&rig, &api, &rule);
    wait_until(|| api.requests("POST events").len() == requests + 3);
    rig.edit_topology(|_| {});
    let recovered = [
        "Node n LinkRecovered no link of example.com/accel is narrowed any more",
        "Pod unlinked LinkRecovered no link of this pod's cards of example.com/accel is narrowed any more",
    ];
    told.expect(&recovered);
    narrow();
    told.expect(&[&narrowed[0], &narrowed[1]]);

    // The link is repaired while no plugin runs, as in a reset.
    wait_for_text(rig.path("features/.linkmap/plugin-events.json"), r#""pod":"unlinked""#);
    drop(restarted);
    rig.edit_topology(|_| {});
    let _last = start(&rig, &api, &rule);
    told.expect(&recovered);
}

#[test]
fn a_cordon_and_its_end_are_told_to_the_node_and_are_no_warnings() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let plugin = start(&rig, &api, &file_rule(""));
    plugin.wait_for_log("registered");
    rig.run("cordon gpu2 --reason rattles");
    let since = rig.cards()[2]["cordon"]["since"].take();
    let mut told = Told::new(&api);
    told.expect(&[&format!(
        "Node n CardCordoned gpu2 of example.com/accel is cordoned since {}: rattles",
        since.as_str().unwrap()
    )]);
    rig.run("uncordon gpu2");
    told.expect(&["Node n CardUncordoned the cordon of gpu2 of example.com/accel has ended"]);
    assert!(api.requests("POST events").iter().all(|event| event["type"] == "Normal"));
}

#[test]
fn a_link_to_a_switch_is_told_only_to_the_holder_of_its_card_and_a_lost_card_does_not_mend_it() {
    let (rig, api, driver) =
        (Rig::new(), ApiServer::start(), Driver::with("nvml", "", "ok s s\nok s s\nok s s"));
    ["p", "q"].iter().for_each(|name| add_pod(&api, name));
    rig.checkpoint(&[
        ["p", "main", "nvidia.com/gpu", "GPU-0"],
        ["q", "main", "nvidia.com/gpu", "GPU-1 GPU-2"],
    ]);
    let mut command = rig.command("source: nvidia, recover-after-seconds: 0");
    let _plugin =
        Process::start(command.arg("--watch-pods").env("NODE_NAME", "n").envs(api.env()).envs(driver.env()));
    wait_until(|| rig.run("status").contains("held by pod default/q"));
    rig.kubelet.wait_for_list("nvidia.com/gpu");
    driver.set("ok s -\nok s s\nok s s");
    let narrowed = "LinkNarrowed a link of nvidia.com/gpu has narrowed: GPU-0 to the switch has 1 lane, down from 2. \
                    GPU-0 is degraded: it has 1 lane to the switch, down from 2, as port 1 is down";
    let mut told = Told::new(&api);
    told.expect(&[&format!("Node n {narrowed}"), &format!("Pod p {narrowed}")]);
    driver.set("ok - -\nok s s\nok s s");
    wait_for_events(&api, 4)[2..]
        .iter()
        .for_each(|event| assert_contains(event, "GPU-0 to the switch has 0 lanes"));
    told.seen = 4;
    driver.set("lost\nok s s\nok s s");
    told.expect(&[
        "Node n CardFailed GPU-0 of nvidia.com/gpu has failed: it does not answer",
        "Pod p CardFailed GPU-0 of nvidia.com/gpu, which this pod holds, has failed: it does not answer",
    ]);
    driver.set("ok s s\nok s s\nok s s");
    let reasons =
        wait_for_events(&api, 10).split_off(6).into_iter().map(|event| event.split(' ').take(3).join(" "));
    assert_eq!(
        reasons.collect_vec(),
        ["Node n CardRecovered", "Node n LinkRecovered", "Pod p CardRecovered", "Pod p LinkRecovered"]
    );
}

#[test]
fn unlinked_cards_are_told_only_where_the_node_has_better_or_has_lost_links() {
    let pairs = "ok 1\nok 0\nok 3\nok 2\nok 5\nok 4\nok 7\nok 6";
    let (rig, api, driver) = (Rig::new(), ApiServer::start(), Driver::with("nvml", "", pairs));
    ["best", "split"].iter().for_each(|name| add_pod(&api, name));
    rig.checkpoint(&[
        ["best", "main", "nvidia.com/gpu", "GPU-0::0 GPU-1::0 GPU-2::0 GPU-3::0"],
        ["split", "main", "nvidia.com/gpu", "GPU-3::1 GPU-4::0 GPU-5::0 GPU-6::0"],
    ]);
    let mut command = rig.command("source: nvidia, share: {replicas: 2}");
    let _plugin =
        Process::start(command.arg("--watch-pods").env("NODE_NAME", "n").envs(api.env()).envs(driver.env()));
    let told = |count| {
        wait_for_events(&api, count).iter().map(|event| event.split(' ').take(3).join(" ")).collect_vec()
    };
    assert_eq!(told(1), ["Pod split UnlinkedCards"]);

    driver.set(&pairs.replacen("ok 1\nok 0", "ok -\nok -", 1));
    assert_eq!(told(4)[1..], ["Node n LinkNarrowed", "Pod best LinkNarrowed", "Pod best UnlinkedCards"]);
}

#[test]
fn a_lost_card_narrows_no_link_and_a_withheld_one_has_not_failed() {
    let (rig, api, driver) =
        (Rig::new(), ApiServer::start(), Driver::with("nvml", "", "ok 1\nok 0\nok 3 3\nok 2 2"));
    add_pod(&api, "p");
    rig.checkpoint(&[["p", "main", "nvidia.com/gpu", "GPU-2::7"]]);
    let mut command = rig.command("source: nvidia");
    let _plugin =
        Process::start(command.arg("--watch-pods").env("NODE_NAME", "n").envs(api.env()).envs(driver.env()));
    rig.kubelet.expect("nvidia.com/gpu", "GPU-0 GPU-1 !GPU-2 GPU-3");
    driver.set("lost\nok -\nok 3 -\nok 2 -");
    let narrowed = "LinkNarrowed a link of nvidia.com/gpu has narrowed: GPU-2 to GPU-3 has 1 lane, down from 2. \
                    GPU-3 is degraded: it has 1 lane, down from 2, as port 1 is down";
    Told::new(&api).expect(&[
        &format!("Node n {narrowed}"),
        "Node n CardFailed GPU-0 of nvidia.com/gpu has failed: it does not answer",
        "Node n CardDegraded GPU-1 of nvidia.com/gpu is degraded: it has 0 lanes, down from 1, as port 0 is down",
        &format!("Pod p {narrowed}"),
    ]);
}

#[test]
fn an_event_is_sent_again_after_an_outage_and_a_missing_right_is_logged() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    add_pod(&api, "p");
    rig.checkpoint(&[["p", "main", ACCEL, "gpu0 gpu3"]]);
    api.refuse("POST events", Some(500));
    let plugin = start(&rig, &api, &file_rule(""));
    wait_for_events(&api, 1);
    api.refuse("POST events", None);
    plugin.wait_for_log("Events are created again");

    api.refuse("POST events", Some(403));
    rig.edit_topology(|topology| topology["links"][0]["lanes"] = 0.into());
    wait_until(|| plugin.log().matches("cannot create an Event").count() == 2);
    rig.kubelet.allocate(ACCEL, "gpu1").unwrap();
}

#[test]
fn neither_a_silent_driver_nor_a_missing_snapshot_is_blamed_on_a_card_or_a_link() {
    let (rig, api, driver) = (Rig::new(), ApiServer::start(), Driver::with("nvml", "", "ok"));
    let gpus = [0, 1].map(|at| Gpu { tiles: 2, ..Gpu::new(at, at) });
    gpus.iter().for_each(|gpu| gpu.plug(&rig.root()));
    let devices = gpus.map(|gpu| json!({"id": gpu.number.to_string(), "pci": gpu.address}));
    let snapshot = rig.path("features/.linkmap/intel.json");
    write(&snapshot, json!({"version": 1, "devices": devices, "links": [{"a": "0", "b": "1"}]}).to_string());
    add_pod(&api, "p");
    rig.checkpoint(&[
        ["p", "main", "nvidia.com/gpu", "GPU-0"],
        ["p", "main", "a.b/tile", "card0-tile0 card1-tile0"],
    ]);
    let mut command = rig.command("source: nvidia}, {source: intel, name: a.b/tile, unit: tile");
    let _plugin =
        Process::start(command.arg("--watch-pods").env("NODE_NAME", "n").envs(api.env()).envs(driver.env()));
    let wait_for_status = |text: &str, is_there| wait_until(|| rig.run("status").contains(text) == is_there);
    wait_for_status("held by pod default/p", true);

    std::fs::remove_file(snapshot).unwrap();
    driver.set("down");
    wait_for_status("it does not answer", true);
    assert_contains(rig.run("status"), "1 lane to card1-tile0");
    driver.set("ok");
    wait_for_status("it does not answer", false);
    driver.xid(0, 79);
    let failed =
        "Pod p CardFailed GPU-0 of nvidia.com/gpu, which this pod holds, has failed: it reported XID 79";
    Told::new(&api)
        .expect(&["Node n CardFailed GPU-0 of nvidia.com/gpu has failed: it reported XID 79", failed]);
}

#[test]
fn a_link_that_narrows_while_the_plugin_is_down_is_told_and_forget_accepts_it() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let plugin = start(&rig, &api, &file_rule(""));
    rig.kubelet.wait_for_list(ACCEL);
    drop(plugin);
    rig.edit_topology(|topology| topology["links"][1]["lanes"] = 8.into());
    let plugin = start(&rig, &api, &file_rule(""));
    assert_contains(&wait_for_events(&api, 1)[0], "gpu2 to gpu3 has 8 lanes, down from 24");

    wait_for_text(rig.path("features/.linkmap/plugin-events.json"), "links");
    drop(plugin);
    rig.run("forget gpu2");
    let _plugin = start(&rig, &api, &file_rule(""));
    assert_contains(&wait_for_events(&api, 2)[1], "LinkRecovered");
    rig.edit_topology(|topology| topology["links"][1]["lanes"] = 2.into());
    assert_contains(&wait_for_events(&api, 3)[2], "gpu2 to gpu3 has 2 lanes, down from 8");
}

#[test]
fn a_link_that_xpumanager_cannot_tell_or_whose_card_it_has_lost_has_not_narrowed() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let gpus = [0, 1].map(|at| Gpu::new(at, at));
    gpus.iter().for_each(|gpu| gpu.plug(&rig.root()));
    let snapshot = |cards: usize, lanes: u32, is_unknown: bool| {
        let device = |gpu: &Gpu| json!({"id": gpu.number.to_string(), "pci": gpu.address, "unknown_links": is_unknown});
        let links = Vec::from_iter((lanes > 0).then(|| json!({"a": "0", "b": "1", "lanes": lanes})));
        let snapshot =
            json!({"version": 1, "devices": gpus[..cards].iter().map(device).collect_vec(), "links": links});
        write(rig.path("features/.linkmap/intel.json"), snapshot.to_string());
    };
    snapshot(2, 24, false);
    let _plugin = start(&rig, &api, "source: intel");
    rig.kubelet.wait_for_list("gpu.intel.com/i915");
    snapshot(2, 0, true);
    wait_until(|| !rig.run("status").contains("24 lanes"));
    snapshot(1, 0, false);
    Told::new(&api).expect(&[
        "Node n CardDegraded card1 of gpu.intel.com/i915 is degraded: xpumanager no longer lists it",
    ]);
}
