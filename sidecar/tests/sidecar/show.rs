use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    process::{fails, succeeds},
    read, read_json, testdata, write,
};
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

#[test]
fn each_pasted_matrix_gives_its_known_links_or_is_refused() {
    for directory in linkmap_tests::sample_sets("pasted") {
        for (name, case) in read_json(directory.join("expected.json")).as_object().unwrap() {
            let mut show = sidecar();
            show.args(["show", "--json", "--from"]).arg(directory.join(name));
            let source = match case["tool"].as_str().unwrap() {
                "rocm-smi" | "amd-smi" => Err("give no link widths"),
                _ if case["links"].is_null() => Err("is cut"),
                "xpu-smi" => Ok("intel"),
                _ => Ok("nvidia"),
            };
            let Ok(source) = source.inspect_err(|cause| assert_contains(fails(&mut show), cause)) else {
                continue;
            };

            let shown: Value = serde_json::from_str(&succeeds(&mut show)).unwrap();
            let all = |key: &str| shown["topology"][key].as_array().unwrap().iter();
            let number = |id: &Value| all("devices").position(|device| device["id"] == *id).unwrap();
            let links: Value = all("links")
                .map(|link| json!([number(&link["a"]), number(&link["b"]), link["lanes"]]))
                .collect();
            assert_eq!(
                [&shown["source"], &json!(all("devices").len()), &links],
                [&json!(source), &case["devices"], &case["links"]],
                "{name}"
            );
            let numa: Option<Value> = all("devices").map(|device| device.get("numa").cloned()).collect();
            assert_eq!(numa.unwrap_or_default(), case["numa"], "{name}");
            let tile_links = all("links").flat_map(|link| {
                let end = move |tiles: &Value, end: &str| format!("{}/{}", number(&link[end]), tiles[end]);
                link["tiles"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(move |tiles| json!([end(tiles, "a"), end(tiles, "b"), tiles["lanes"]]))
            });
            assert_eq!(
                tile_links.collect_vec(),
                case["tile_links"].as_array().cloned().unwrap_or_default(),
                "{name}"
            );
        }
    }
}

#[test]
fn text_of_no_known_kind_is_called_that_and_only_xpumanagers_metrics_are_blamed_on_its_version() {
    let rig = Rig::new();
    for (text, cause) in [
        ("Dear colleague,\nthe cards are slow.\n", "text of no known kind"),
        ("# Notes\nsee you at 10", "text of no known kind"),
        ("# HELP node_load1 Load\nnode_load1 0.5\n", "none of xpumanager's metrics"),
        ("xpum_power_watts{sub_dev=\"0\"} 50\n", "older than 1.2.1"),
    ] {
        write(rig.path("text"), text);
        assert_contains(fails(sidecar().args(["show", "--from"]).arg(rig.path("text"))), cause);
    }
    let paste = testdata("pasted/xpu-x2-tiles-bars.txt");
    assert_contains(
        fails(sidecar().args(["show", "--source=nvidia", "--from"]).arg(paste)),
        "describes intel cards",
    );
}

#[test]
fn its_own_json_gives_the_same_again() {
    let rig = Rig::new();
    let show = |path| succeeds(sidecar().args(["show", "--json", "--from"]).arg(path));
    for file in ["xpum/max1550-x4.prom", "pasted/nvidia-x4-ring.txt", "topologies/cube-mesh.json"] {
        let shown = show(testdata(file));
        write(rig.path("shown.json"), &shown);
        assert_eq!(show(rig.path("shown.json")), shown, "{file}");
    }
    write(
        rig.path("shown.json"),
        show(testdata("pasted/nvidia-x4-ring.txt")).replace("\"nvidia\"", "\"nvida\""),
    );
    assert_contains(
        fails(sidecar().args(["show", "--from"]).arg(rig.path("shown.json"))),
        "unknown source \"nvida\"",
    );
}

#[test]
fn two_files_are_refused_wherever_their_flags_stand() {
    for args in
        ["show --from F --from F", "-from F show --from=F", "--once --dst-file-path - --from F -from=F"]
    {
        let args = args.split(' ').map(|arg| arg.replace('F', "testdata/topologies/cube-mesh.json"));
        assert_contains(fails(sidecar().args(args).current_dir(linkmap_tests::repository())), "given twice");
    }
}
