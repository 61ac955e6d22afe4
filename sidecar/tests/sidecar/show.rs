use itertools::Itertools;
use linkmap_tests::{assert_contains, process::succeeds, read, testdata, write};
use serde_json::{Value, json};

use crate::{Rig, sidecar};

#[test]
fn the_matrix_gives_widths_and_distances_and_the_labels_follow() {
    let output =
        succeeds(sidecar().args(["show", "--from"]).arg(testdata("xpum/max1100-x4-failed-port.prom")));
    let rows = output.lines().map(|line| line.split_whitespace().take(8).join(" ")).collect_vec();
    assert_eq!(rows[1], "gpu0 X L4 SYS SYS 0 0000:19:00.0 degraded");
    assert_eq!(rows[4], "gpu3 SYS SYS L24 X 1 0000:49:00.0 ok");
    assert_contains(output, "intel.degraded=true\n");
}

#[test]
fn json_describes_a_live_source() {
    let rig = Rig::new();
    let output = succeeds(sidecar().args(["show", "-json", "-xpum-port", &rig.exporter.port.to_string()]));
    let shown: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(shown["topology"]["links"][0]["lanes"], 8);
    assert_eq!(shown["labels"]["gpu.intel.com/xe-links"], "0.0-1.0_0.1-1.1");
}

#[test]
fn names_stay_text_in_the_picture() {
    let rig = Rig::new();
    let device = json!({"id": "<script>&", "model": "\u{1b}[2J</text>", "healthy": false});
    for devices in [json!([]), json!([device])] {
        write(rig.path("node"), json!({"version": 1, "devices": devices}).to_string());
        let output = succeeds(
            sidecar().args(["show", "--from"]).arg(rig.path("node")).arg("--svg").arg(rig.path("a.svg")),
        );
        assert!(!output.contains('\u{1b}'));
    }
    let svg = read(rig.path("a.svg"));
    for text in [">&lt;script&gt;&amp;<", "[2J&lt;/text&gt;", ">unhealthy<"] {
        assert_contains(&svg, text);
    }
    assert!(!svg.contains('\u{1b}'));
}
