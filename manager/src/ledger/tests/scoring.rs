//! Checks how nodes are ranked.

use serde_json::Value;

use super::*;

#[test]
fn singles_go_where_they_break_no_pair_and_shares_where_it_is_fullest() {
    let pods = vec![bound(pod("p", GPU, 1), "split", "a"), bound(pod("q", MEMORY, 6), "used", "a")];
    let ledger = ledger_with(
        [("whole", pairs(4)), ("split", pairs(4)), ("empty", memory()), ("used", memory())],
        pods,
    );
    assert_eq!(scores(&ledger, &pod("r", GPU, 1), ["whole", "split"]), [0, 10]);
    assert_eq!(scores(&ledger, &pod("r", MEMORY, 2), ["empty", "used"]), [2, 10]);
}

/// Describes a node whose cards a to d are all linked, and which has these further keys for each card that is `marked`.
fn mesh(lanes: u32, marked: &str, keys: &str) -> String {
    let links = (0..4).flat_map(|b| (0..b).map(move |a| [a, b, lanes])).collect::<Vec<_>>();
    let text = pairs(0).replace("[[0,1,0],[2,3,0]]", &json!(links).to_string());
    marked
        .chars()
        .fold(text, |text, id| text.replace(&format!(r#""id":"{id}""#), &format!(r#""id":"{id}",{keys}"#)))
}

#[test]
fn nodes_are_ranked_by_width_with_the_lanes_to_a_switch_counted_once() {
    let ledger = ledger_with(
        [
            ("pairs", pairs(24)),
            ("mesh", mesh(8, "", "")),
            ("switch", mesh(12, "abcd", r#""switched":true"#)),
            ("none", pairs(0)),
        ],
        Vec::new(),
    );
    let [two, four] = [2, 4].map(|size| pod("p", GPU, size));
    assert_eq!(scores(&ledger, &four, ["pairs", "mesh"]), [0, 10]);
    assert_eq!(scores(&ledger, &four, ["switch", "mesh"]), [5, 10]);
    assert_eq!(scores(&ledger, &two, ["switch", "mesh"]), [10, 6]);
    assert_eq!(scores(&ledger, &four, ["pairs", "none"]), [10, 9]);
    let far_apart = ledger_with([("wide", pairs(24)), ("thin", pairs(1))], Vec::new());
    assert_eq!(scores(&far_apart, &two, ["wide", "thin"]), [10, 1]);
}

/// Describes a node whose devices a to d are parts of these `cards`, by that `key`. Those of one card have 16 lanes.
fn parts(key: &str, cards: [&str; 4], lanes: u32) -> String {
    let mut node: Value = serde_json::from_str(&pairs(0)).unwrap();
    let link = |a: usize, b: usize| json!([a, b, if cards[a] == cards[b] { 16 } else { lanes }]);
    node["resources"][0]["links"] = (0..4).flat_map(|b| (0..b).map(move |a| link(a, b))).collect();
    (0..4).for_each(|at| node["resources"][0]["cards"][at][key] = cards[at].into());
    node.to_string()
}

#[test]
fn tiles_are_not_ahead_of_wider_cards_of_the_same_resource() {
    let unlinked = parts("tile_of", ["w", "x", "y", "z"], 0);
    let whole = parts("tile_of", ["x", "x", "y", "y"], 0);
    let ledger = ledger_with([("unlinked", unlinked), ("whole", whole), ("cards", pairs(24))], Vec::new());
    assert_eq!(scores(&ledger, &pod("p", GPU, 2), ["unlinked", "cards"]), [0, 10]);
    assert_eq!(scores(&ledger, &pod("p", GPU, 2), ["whole", "cards"]), [6, 10]);
}

#[test]
fn scattered_partitions_are_far_behind_although_more_cards_are_wider() {
    let [two, four] =
        [["x", "x", "y", "y"], ["w", "x", "y", "z"]].map(|cards| parts("partition_of", cards, 1));
    let ledger = ledger_with([("two", two), ("four", four)], Vec::new());
    assert_eq!(scores(&ledger, &pod("p", GPU, 4), ["two", "four"]), [10, 1]);
}

#[test]
fn a_node_with_sound_cards_is_ahead_of_an_equally_wide_one_without() {
    const ERRORS: &str = r#""degraded":true"#;
    let ledger = ledger_with(
        [
            ("n", mesh(8, "a", ERRORS)),
            ("sound", mesh(8, "", "")),
            ("narrow", mesh(7, "", "")),
            ("errors", mesh(1, "abcd", ERRORS)),
            ("ports", mesh(1, "abcd", r#""degraded":true,"link_fault_only":true"#)),
        ],
        Vec::new(),
    );
    let [one, three, four] = [1, 3, 4].map(|size| pod("p", GPU, size));
    assert_eq!([place(&ledger, &one), place(&ledger, &three)], ["b", "b,c,d"]);
    assert_eq!(scores(&ledger, &three, ["n", "sound"]), [10, 10]);
    assert_eq!(scores(&ledger, &four, ["n", "sound"]), [7, 10]);
    assert_eq!(scores(&ledger, &four, ["n", "narrow"]), [10, 8]);
    assert_eq!(scores(&ledger, &one, ["errors", "sound"]), [1, 5]);
    assert_eq!(scores(&ledger, &one, ["ports", "sound"]), [8, 0]);

    let shares = ledger_with(
        [("n", memory().replace(r#""id":"a""#, &format!(r#""id":"a",{ERRORS}"#)))],
        vec![bound(pod("p", MEMORY, 1), "n", "a")],
    );
    let share = pod("q", MEMORY, 1);
    assert_eq!([place(&shares, &share), place(&shares, &timed(share, "0.5", "1"))], ["b", "b:50051"]);
}

#[test]
fn a_small_job_goes_to_the_fullest_of_equal_nodes_and_never_to_a_narrower_one() {
    let switch = |lanes| mesh(lanes, "abcd", r#""switched":true"#);
    let ledger = ledger_with(
        [("idle", switch(18)), ("used", switch(18)), ("narrow", switch(12))],
        vec![bound(pod("p", GPU, 1), "used", "a"), bound(pod("q", GPU, 2), "narrow", "a,b")],
    );
    let [one, two] = [1, 2].map(|size| pod("r", GPU, size));
    assert_eq!(scores(&ledger, &two, ["idle", "used"]), [9, 10]);
    assert_eq!(scores(&ledger, &two, ["idle", "narrow"]), [10, 6]);
    assert_eq!(scores(&ledger, &one, ["idle", "used"]), [0, 1]);
    let unpacked = |pod| {
        let on = |node| place_on(&ledger, node, pod, |placed| placed.score()).unwrap();
        place::normalize_scores(&["idle", "used"].map(on), false)
    };
    assert_eq!([unpacked(&one), unpacked(&two)], [[0, 0], [10, 10]]);
}

#[test]
fn packing_keeps_connected_cards_ahead_of_unconnected_ones() {
    let nodes = [("wide", pairs(24)), ("idle", pairs(1)), ("used", pairs(1)), ("none", pairs(0))];
    let ledger = ledger_with(nodes, vec![bound(pod("p", GPU, 1), "used", "a")]);
    let two = pod("q", GPU, 2);
    let on = |node| place_on(&ledger, node, &two, |placed| placed.score()).unwrap();
    assert_eq!(place::normalize_scores(&["wide", "idle", "used", "none"].map(on), true), [10, 1, 1, 0]);
}
