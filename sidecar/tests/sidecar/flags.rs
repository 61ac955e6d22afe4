use linkmap_tests::{
    assert_contains,
    http::{Exporter, Reply},
    process::{fails, succeeds},
    testdata,
    xpum::Node,
};

use crate::{once, sidecar};

#[test]
fn go_command_lines_work_unchanged() {
    let exporter = Exporter::start(Reply::ok(Node::bridged_pairs().body()));
    let klog = "-v=2 -v 1 --logtostderr -alsologtostderr=false -stderrthreshold INFO -vmodule=a=1 -log_dir /x -one_output";
    for (args, first_line) in [
        (klog, "gpu.intel.com/xe-links="),
        ("-allow-subdeviceless-links", "gpu.intel.com/xe-links=0.0-1.0_2.0-3.0"),
        (
            "-allow-subdeviceless-links -allow-subdeviceless-links=false -use-https=F -cert=",
            "gpu.intel.com/xe-links=",
        ),
        ("--allow-subdeviceless-links=1 -lane-count 030 -label-namespace a.b", "a.b/xe-links=2.0-3.0"),
        (
            "-allow-subdeviceless-links -lane-count=0x19 -tmp-dir-prefix /x -startup-delay 99",
            "gpu.intel.com/xe-links=",
        ),
    ] {
        let output =
            succeeds(once(exporter.port).args(args.split(' ')).env("http_proxy", "http://127.0.0.1:1"));
        assert_eq!(output.lines().next(), Some(first_line), "{args}");
        assert_contains(output, "intel.mesh-lanes=24\n");
    }
    assert_contains(succeeds(sidecar().arg("-help")), "--xpum-port");
}

#[test]
fn a_bad_value_stops_it_at_start() {
    for (args, message) in [
        ("-interval=0", "at least 1"),
        ("-interval -5", "-5"),
        ("-expiry=99999999999999", "ten years"),
        ("-label-namespace=GPU.intel.com", "lower-case DNS name"),
        ("-label-namespace=kubernetes.io", "NFD refuses"),
        ("-xpum-port=70000", "65535"),
        ("-on-exit=never", "keep"),
        ("-dst-file-path=/", "is a directory"),
        ("-url=127.0.0.1:29999", "http://"),
        ("-url=http://Nœud/metrics", "ASCII"),
        ("-url=http://a:b@127.0.0.1:1/", "--basic-auth-file"),
        ("-url=http://127.0.0.1:1/ -cert=x", "https://"),
        ("-from=/no/such/file", "/no/such/file"),
        ("-no-such-flag", "no-such-flag"),
        // Go would read this as true, and ignore every later flag.
        ("-allow-subdeviceless-links false", "false"),
    ] {
        assert_contains(fails(sidecar().arg("--dst-file-path=-").args(args.split(' '))), message);
    }
}

#[test]
fn from_reads_a_saved_body_or_a_topology_file() {
    let from = |name| succeeds(once(1).arg("--from").arg(testdata(name)));
    assert_contains(from("xpum/max1550-x2.prom"), "gpu.intel.com/xe-links=0.0-1.1_0.1-1.0\n");
    let labels = from("topologies/bridged-pairs.json");
    assert_contains(&labels, "/file.mesh-lanes=24\n");
    assert!(!labels.contains("xe-links"));

    let (reader, mut writer) = std::io::pipe().unwrap();
    std::io::Write::write_all(
        &mut writer,
        &std::fs::read(testdata("topologies/bridged-pairs.json")).unwrap(),
    )
    .unwrap();
    drop(writer);
    assert_eq!(succeeds(once(1).arg("--from=/dev/stdin").stdin(reader)), labels);
}
