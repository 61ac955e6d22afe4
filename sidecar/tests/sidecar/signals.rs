//! Checks the signals that set the label `degraded`.

use std::{
    fs::File,
    process::Command,
    time::{Duration, SystemTime},
};

use linkmap_tests::{
    assert_contains,
    http::{Reply, free_address, get},
    intel::Gpu,
    pci::{nvidia_cards, rdma_beside},
    process::{Process, succeeds},
    read, read_json, undated,
    vendor::Driver,
    wait_for, write,
    xpum::{Node, pci_address},
};

use crate::{Rig, sidecar};

const SNAPSHOT: &str = ".linkmap/intel.json";
const HISTORY: &str = ".linkmap/sidecar-intel-history.json";

impl Rig {
    /// Takes one reading in a new process. It returns whether the node is degraded, and the reasons in the snapshot.
    fn read(&self, body: &str) -> (bool, Vec<String>) {
        self.exporter.reply([Reply::ok(body)]);
        succeeds(self.with_root().args(["--once", "--rdma"]));
        let devices = read_json(self.path(SNAPSHOT))["devices"].take();
        let reasons = devices.as_array().unwrap().iter().filter_map(|device| device["reason"].as_str());
        (self.labels().contains("intel.degraded=true"), reasons.map(String::from).collect())
    }

    fn with_root(&self) -> Command {
        std::fs::create_dir_all(self.path("root")).unwrap();
        let mut command = sidecar();
        command.args(self.args()).arg("--root").arg(self.path("root"));
        command
    }

    fn forget(&self, card: &str) {
        succeeds(sidecar().args(self.args()).args(["forget", card]));
    }
}

fn sound() -> (bool, Vec<String>) {
    (false, Vec::new())
}

fn without_first_link() -> Node {
    let mut node = Node::planes(3, 4);
    node.links.remove(0);
    node
}

#[test]
fn an_xe_link_that_narrows_or_dies_is_a_fault_until_it_is_back_or_forgotten() {
    let (rig, whole) = (Rig::new(), Node::planes(3, 4).body());
    assert_eq!(rig.read(&whole), sound());
    let narrowed = rig.read(&without_first_link().body());
    let expected = [1, 0].map(|peer| format!("its link to {} has 4 lanes, down from 8", pci_address(peer)));
    assert!(narrowed.0 && narrowed.1.iter().map(undated).eq(expected), "{narrowed:?}");
    assert_eq!(rig.read(&without_first_link().body()), narrowed);
    assert_eq!(rig.read(&whole), sound());

    let mut dead = without_first_link();
    dead.links.remove(0);
    assert_contains(&rig.read(&dead.body()).1[0], "has 0 lanes, down from 8 (since ");
    rig.forget("card1");
    assert_eq!(rig.read(&dead.body()), sound());
}

#[test]
fn a_card_that_vanishes_is_a_fault_and_the_new_numbers_of_the_others_are_none() {
    let (rig, whole) = (Rig::new(), Node::bridged_pairs().body());
    // The first card has gone, and the pair with 24 lanes now has the numbers 1 and 2.
    let renumbered = (0..3).rev().fold(Node::new(3, 1, &[((1, 0), (2, 0), 24)]).body(), |body, card| {
        body.replace(&pci_address(card), &pci_address(card + 1))
    });
    for (body, degraded) in
        [(&whole, false), (&renumbered, true), (&renumbered, true), (&whole, false), (&renumbered, true)]
    {
        assert_eq!(rig.read(body), (degraded, Vec::new()));
    }
    // The lost card had this number too.
    rig.forget("gpu0");
    assert_eq!(rig.read(&renumbered), (true, Vec::new()));
    rig.forget(&pci_address(0));
    assert_eq!(rig.read(&renumbered), sound());
}

#[test]
fn unknown_links_missing_addresses_and_removed_virtual_functions_are_no_faults() {
    let whole = Node::planes(3, 4);
    let unknown = [((0, 0), (1, 0)), ((1, 0), (0, 0))].iter().fold(whole.body(), |body, &(from, to)| {
        let row = whole.row(from, to, 4);
        body.replace(&row, &row.replace("} 1.0", "} -1.0"))
    });
    let with_function = Node::new(2, 1, &[]).body().replace(&pci_address(1), "0000:19:00.1");
    for bodies in [
        [whole.body(), unknown],
        [whole.body(), whole.body().replace("pci_bdf", "other")],
        [whole.body().replace("pci_bdf", "other"), whole.body()],
        [with_function, Node::new(1, 1, &[]).body()],
    ] {
        let rig = Rig::new();
        bodies.iter().for_each(|body| assert_eq!(rig.read(body), sound()));
    }
}

#[test]
fn a_reason_names_the_ports_and_the_counter() {
    let description = "Ports Tile1-5 are up but have quality and/or speed degradation. Ports Tile0-7 are configured down. \
                       Ports Tile0-1 Tile0-2 connection instabilities are preventing workloads making forward progress. ";
    let node = Node { port_status: vec![(0, 2), (1, 1)], uncorrectable: vec![2], ..Node::bridged_pairs() };
    let body = node.body().replacen("Ports Tile0-1, Tile0-2", description, 1);
    let expected = [
        "xpumanager reports ports Tile0-1,Tile0-2 as failed",
        "xpumanager reports ports Tile0-1,Tile0-2 as degraded",
        "xpum_cache_errors_total counts uncorrectable errors",
    ];
    assert_eq!(Rig::new().read(&body).1.iter().map(undated).collect::<Vec<_>>(), expected);
}

#[test]
fn links_that_an_earlier_release_stored_by_their_numbers_still_count() {
    let rig = Rig::new();
    rig.read(&Node::planes(3, 4).body());
    let stored = read(rig.path(HISTORY));
    let (cards, links) = stored.split_once("widest_links").unwrap();
    let links =
        (0..3).fold(links.to_owned(), |links, card| links.replace(&pci_address(card), &format!("gpu{card}")));
    write(rig.path(HISTORY), format!("{cards}widest_links{links}"));
    assert_eq!(rig.read(&without_first_link().body()).1.len(), 2);
}

#[test]
fn a_good_reading_renews_the_time_of_an_unchanged_snapshot_once_a_minute() {
    let (rig, body) = (Rig::new(), Node::bridged_pairs().body());
    rig.read(&body);
    for (seconds, is_renewed) in [(1, false), (61, true)] {
        let (file, time) =
            (File::open(rig.path(SNAPSHOT)).unwrap(), SystemTime::now() - Duration::from_secs(seconds));
        file.set_modified(time).unwrap();
        rig.read(&body);
        assert_eq!(file.metadata().unwrap().modified().unwrap() > time, is_renewed);
    }
}

#[test]
fn faults_in_sysfs_set_the_label_and_are_left_out_of_the_plugins_snapshot() {
    let (rig, body) = (Rig::new(), Node::new(2, 1, &[]).body());
    let [card, _] = [0, 1].map(|at| Gpu::new(at, at).plug_into_switch(&rig.path("root")));
    let device = rdma_beside(&card, 7);
    for (lanes, is_up) in [(16, true), (4, true), (16, true), (16, false), (16, true)] {
        card.set_lanes(lanes);
        device.set_up(is_up);
        assert_eq!(rig.read(&body), (lanes < 16 || !is_up, Vec::new()));
    }

    card.set_lanes(8);
    let shown = undated(succeeds(rig.with_root().arg("show")));
    assert_contains(&shown, "degraded  Intel(R) Data Center GPU Max 1100  mlx5_7\n");
    assert_contains(&shown, "Max 1100  -\ngpu0: its PCIe link has 8 lanes, down from 16\n");
    // A saved body may be another node's.
    write(rig.path("body.prom"), &body);
    assert_contains(
        succeeds(rig.with_root().args(["show", "--from"]).arg(rig.path("body.prom"))),
        "degraded=false",
    );
}

#[test]
fn a_topology_file_that_labels_the_node_has_its_links_checked() {
    let rig = Rig::new();
    let [card] = nvidia_cards(&rig.path("root"));
    write(rig.path("cards.json"), r#"{"version": 1, "devices": [{"id": "a", "pci": "0000:1a:00.0"}]}"#);
    for lanes in [16, 4] {
        card.set_lanes(lanes);
        succeeds(rig.with_root().args(["--once", "--from"]).arg(rig.path("cards.json")));
        assert_contains(rig.labels(), &format!("file.degraded={}", lanes < 16));
    }
}

#[test]
fn each_pcie_link_up_to_the_root_port_has_its_width_speed_and_errors_exported() {
    let (rig, driver, address) = (Rig::new(), Driver::with("nvml", "", "ok"), free_address());
    let [card] = nvidia_cards(&rig.path("root"));
    card.set_lanes(8)
        .set("current_link_speed", "2.5 GT/s")
        .set("aer_dev_correctable", "RxErr 2\nBadTLP 5\nTOTAL_ERR_COR 7");
    card.parent()
        .set("aer_dev_fatal", "DLP 1\nTOTAL_ERR_FATAL 1")
        .parent()
        .set("current_link_speed", "Unknown");
    let _sidecar =
        Process::start(rig.with_root().args(["--source=nvidia", "--listen", &address]).envs(driver.env()));
    let metrics = wait_for(|| get(&address, "/metrics").1, |metrics| metrics.contains("linkmap_pcie_"));
    let series = metrics.lines().filter_map(|line| line.strip_prefix("linkmap_pcie_"));
    let mut series: Vec<_> =
        series.map(|line| line.replace(r#"card="GPU-0",pci="0000:1a:00.0","#, "")).collect();
    series.sort();
    let expected = [
        r#"errors_total{device="0000:1a:00.0",severity="correctable"} 7"#,
        r#"errors_total{device="0000:e1:00.0",severity="fatal"} 1"#,
        r#"link_lanes{device="0000:1a:00.0"} 8"#,
        r#"link_lanes{device="0000:e0:00.0"} 16"#,
        r#"link_transfers_per_second{device="0000:1a:00.0"} 2500000000"#,
    ];
    assert_eq!(series, expected);
}
