//! Checks that a kubelet which starts finds every held id healthy, until it has admitted its pods.

use std::{io::Write, net::TcpStream};

use linkmap_tests::{
    assert_contains,
    http::{free_address, get},
    process::{Process, Signal},
    wait_for_text, wait_until,
};

use crate::{ACCEL, Rig, file_rule, holders::hold};

const RECORD: &str = "features/.linkmap/kubelet.json";

#[test]
fn the_holders_of_cordoned_faulty_and_vanished_cards_are_spared_and_no_new_pod_gets_those() {
    let rig = Rig::new();
    let _plugin = rig.start(&file_rule(""));
    hold(&rig, ACCEL, "gpu0 gpu2 gpu3");
    wait_for_text(rig.path(RECORD), "socket");
    rig.run("cordon gpu0");
    rig.run("cordon gpu1");
    rig.edit_topology(|topology| {
        topology["devices"][2]["healthy"] = false.into();
        topology["devices"].as_array_mut().unwrap().pop();
        topology["links"].as_array_mut().unwrap().clear();
    });
    rig.kubelet.expect(ACCEL, "!gpu0 !gpu1 !gpu2 !gpu3");

    rig.kubelet.restart();
    rig.kubelet.expect(ACCEL, "gpu0 !gpu1 gpu2 gpu3");
    assert_contains(rig.kubelet.allocate(ACCEL, "gpu0").unwrap_err(), "is cordoned");
    assert_contains(rig.kubelet.allocate(ACCEL, "gpu2").unwrap_err(), "is unhealthy");
    rig.kubelet.expect(ACCEL, "!gpu0 !gpu1 !gpu2 !gpu3");
}

#[test]
fn a_plugin_that_restarts_with_the_kubelet_spares_an_unplugged_devices_holder_until_the_next_probe() {
    let (rig, address) = (Rig::new(), free_address());
    rig.touch("/dev/cam0");
    let start = || {
        let mut command = rig.command(&format!("source: dev, name: {ACCEL}, match: cam"));
        Process::start(command.args(["--listen", &address, "--clock-speed=1000"]))
    };
    let probe = || {
        let request = "GET /readyz HTTP/1.0\r\nUser-Agent: kube-probe/1.34\r\n\r\n";
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        std::io::read_to_string(stream).unwrap();
    };
    let mut first = start();
    hold(&rig, ACCEL, "cam0");
    probe();
    wait_for_text(rig.path(RECORD), "\"has_probed\":true");
    first.stop(Signal::KILL);
    rig.unplug("cam0");
    rig.kubelet.restart();

    let lists = rig.kubelet.lists(ACCEL).len();
    let second = start();
    wait_until(|| rig.kubelet.lists(ACCEL).len() > lists);
    assert_eq!(rig.kubelet.devices(ACCEL), "cam0");
    // By the plugin's clock, many minutes pass. Only the kubelet's own requests count.
    get(&address, "/readyz");
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(rig.kubelet.sockets().len(), 2);
    probe();
    second.wait_for_log("example.com/accel is no longer offered");
}
