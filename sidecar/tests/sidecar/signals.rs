//! Checks the signals that set the label `degraded`.

use std::{
    fs::File,
    time::{Duration, SystemTime},
};

use linkmap_tests::{
    assert_contains,
    http::Reply,
    process::succeeds,
    read, read_json, undated, write,
    xpum::{Node, pci_address},
};

use crate::{Rig, sidecar};

const SNAPSHOT: &str = ".linkmap/intel.json";
const HISTORY: &str = ".linkmap/sidecar-intel-history.json";

impl Rig {
    /// Takes one reading in a new process. It returns whether the node is degraded, and the reasons in the snapshot.
    fn read(&self, body: &str) -> (bool, Vec<String>) {
        self.exporter.reply([Reply::ok(body)]);
        succeeds(sidecar().args(self.args()).arg("--once"));
        let devices = read_json(self.path(SNAPSHOT))["devices"].take();
        let reasons = devices.as_array().unwrap().iter().filter_map(|device| device["reason"].as_str());
        (self.labels().contains("intel.degraded=true"), reasons.map(String::from).collect())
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
