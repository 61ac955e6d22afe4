//! Checks `api: none`, under which another plugin hands out the cards.

use linkmap_tests::{
    api_server::ApiServer,
    assert_contains,
    http::{free_address, get},
    intel::Gpu,
    process::{Process, fails},
    read_json,
    vendor::{BRIDGED_PAIRS, Driver},
    wait_for, wait_until, write,
};
use serde_json::{Value, json};

use crate::{ACCEL, Rig, add_pod, check, file_rule, free_labels::FILE};

const GPU: &str = "nvidia.com/gpu";
const IDLE: &str = "mesh-size=2 count=4 percent=100 lanes-lost=2 width-2=4 width-3=0 width-4=0";

fn start(rig: &Rig, api: &ApiServer, driver: &Driver, rule: &str) -> (Process, String) {
    let (mut command, address) = (rig.command(&format!("api: none, {rule}")), free_address());
    command.args(["--listen", &address]).env("NODE_NAME", "n").envs(api.env()).envs(driver.env());
    (Process::start(&mut command), address)
}

fn sockets(rig: &Rig) -> usize {
    let names = std::fs::read_dir(rig.path("plugins")).unwrap().flatten();
    names.filter(|entry| entry.file_name().to_string_lossy().starts_with("linkmap-")).count()
}

#[test]
fn it_follows_cards_and_replicas_and_registers_nothing() {
    let (rig, api, driver) = (Rig::new(), ApiServer::start(), Driver::with("nvml", "", BRIDGED_PAIRS));
    rig.checkpoint(&[]);
    let (plugin, address) = start(&rig, &api, &driver, "source: nvidia");
    rig.expect_free(FILE, "nvidia", IDLE);
    wait_until(|| get(&address, "/readyz").0 == 200);

    ["p", "q"].into_iter().for_each(|pod| add_pod(&api, pod));
    rig.checkpoint(&[["p", "main", GPU, "GPU-0"], ["q", "main", GPU, "GPU-1::3"]]);
    let busy = "mesh-size=2 count=2 percent=50 lanes-lost=2 width-2=2 width-3=0 width-4=0";
    rig.expect_free(FILE, "nvidia", busy);
    let cards = rig.cards();
    for (card, pod) in ["p", "q"].into_iter().enumerate() {
        let seen =
            ["/health", "/holders/0/pod", "/shares/used", "/shares/free"].map(|key| cards[card].pointer(key));
        assert_eq!(json!(seen), json!(["healthy", pod, 1, 0]));
    }
    let status = rig.run("status");
    assert!(
        status.contains("nvidia.com/gpu (handed out by another plugin)") && !status.contains("double"),
        "{status}"
    );
    let metrics = get(&address, "/metrics").1;
    assert_contains(&metrics, r#"card="GPU-1",namespace="default",pod="q",pci="0000:2a:00.0"} 1"#);
    assert!(!metrics.contains("linkmap_registered{"), "that would raise an alert: {metrics}");
    assert_contains(fails(rig.bare().args(["cordon", "GPU-2"])), "another plugin hands out nvidia.com/gpu");

    drop(plugin);
    std::fs::remove_file(rig.path(FILE)).unwrap();
    let (plugin, _) = start(&rig, &api, &driver, "source: nvidia");
    rig.expect_free(FILE, "nvidia", busy);
    ["pods/p", "pods/q"].into_iter().for_each(|pod| api.apply(pod, Value::Null));
    rig.expect_free(FILE, "nvidia", IDLE);
    assert!(sockets(&rig) == 0 && !plugin.log().contains("registered"));
}

#[test]
fn an_unknown_id_withdraws_the_labels_and_a_card_that_is_not_offered_is_not_free() {
    let (rig, api, driver) = (Rig::new(), ApiServer::start(), Driver::with("nvml", "", BRIDGED_PAIRS));
    rig.checkpoint(&[]);
    let (plugin, _) = start(&rig, &api, &driver, "source: nvidia");
    rig.expect_free(FILE, "nvidia", IDLE);
    add_pod(&api, "p");
    rig.checkpoint(&[["p", "main", GPU, "GPU-0 nvidia1"]]);
    plugin.wait_for_log("holds the id \"nvidia1\" of nvidia.com/gpu");
    rig.expect_free(FILE, "nvidia", "");
    assert_eq!(rig.cards()[3]["shares"]["free"], 0);
    api.apply("pods/p", Value::Null);
    rig.expect_free(FILE, "nvidia", IDLE);

    let path = rig.path("plugins/kubelet_internal_checkpoint");
    let mut checkpoint = read_json(&path);
    checkpoint["Data"]["RegisteredDevices"] = json!({GPU: ["GPU-1", "GPU-2", "GPU-3"]});
    write(&path, checkpoint.to_string());
    rig.expect_free(
        FILE,
        "nvidia",
        "mesh-size=2 count=3 percent=75 lanes-lost=0 width-2=2 width-3=0 width-4=0",
    );
    assert_eq!(rig.cards()[0]["shares"]["free"], 0);
    assert!(!rig.run("status").contains("no plugin offers"));
    checkpoint["Data"]["RegisteredDevices"] = json!({GPU: []});
    write(&path, checkpoint.to_string());
    rig.expect_free(FILE, "nvidia", "mesh-size=0 count=0 percent=0 width-2=0 width-3=0 width-4=0");
    assert_contains(rig.run("status"), "no plugin offers any of this rule's devices as nvidia.com/gpu");
}

#[test]
fn partitions_and_intels_shares_are_known_by_their_vendors_ids() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let driver = Driver::with("nvml", "", "mig instances=7:1g.6gb,8:1g.6gb\nmig instances=7:1g.6gb");
    [Gpu::new(0, 0), Gpu::new(1, 1)].iter().for_each(|gpu| gpu.plug(&rig.root()));
    add_pod(&api, "p");
    rig.checkpoint(&[["p", "a", GPU, "MIG-0-8-1g::1"], ["p", "b", "gpu.intel.com/i915", "card1-7"]]);
    let _plugin =
        start(&rig, &api, &driver, "source: nvidia, partitions: single}, {source: intel, api: none");
    rig.expect_free(FILE, "nvidia", "mesh-size=1 count=1 percent=50 lanes-lost=0 width-2=0 width-3=0");
    rig.expect_free(FILE, "intel", "mesh-size=1 count=1 percent=50 lanes-lost=0 width-2=0");
}

#[test]
fn a_rule_that_turns_to_following_leaves_the_kubelet_and_its_cordons_have_no_effect() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    add_pod(&api, "p");
    rig.checkpoint(&[["p", "main", ACCEL, "gpu0"]]);
    let plugin = Process::start(rig.command(&file_rule("")).env("NODE_NAME", "n").envs(api.env()));
    plugin.wait_for_log("registered");
    rig.run("cordon gpu3");
    rig.reload(&plugin, &format!("{{{}}}", file_rule("api: none")));
    wait_for(|| sockets(&rig), |count| *count == 0);
    rig.expect_free(
        FILE,
        "file",
        "mesh-size=2 count=3 percent=75 lanes-lost=0 width-2=24 width-3=0 width-4=0",
    );
    assert_contains(rig.run("status"), "the cordon of gpu3 has no effect");
    rig.run("uncordon gpu3");
    wait_until(|| !rig.run("status").contains("has no effect"));
    assert_eq!(check(&mut rig.command(&file_rule("api: none")))["resources"][0]["api"], "none");
}
