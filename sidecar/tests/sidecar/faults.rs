//! A bad reading never changes a label.

use linkmap_tests::{
    assert_contains,
    http::{Exporter, Reply, free_address},
    process::{Signal, fails, succeeds},
    wait_until, write,
    xpum::Node,
};

use crate::{Rig, mesh, once, sidecar};

fn survives(replies: impl IntoIterator<Item = Reply>, cause: &str) {
    let rig = Rig::new();
    let sidecar = rig.start(&[]);
    let before = rig.wait_for_mesh(2);

    rig.exporter.reply(replies);
    sidecar.wait_for_log(cause);
    rig.exporter.wait_for_more_requests(2);
    assert_eq!(rig.labels(), before);
    assert_eq!(sidecar.log().matches("reading failed").count(), 1);

    rig.exporter.reply([mesh(3)]);
    rig.wait_for_mesh(3);
    assert_eq!(sidecar.log().matches("recovered").count(), 1);
}

/// Another node than the rig's, so that believing any of it would show.
fn other_body() -> String {
    Node::planes(4, 4).body()
}

fn without_row(number: usize) -> Reply {
    let body = other_body();
    let lost = body.lines().filter(|line| line.starts_with("xpum_topology_link")).nth(number).unwrap();
    Reply::ok(body.replace(lost, ""))
}

fn raw(text: String) -> Reply {
    Reply::Bytes(text.into_bytes().into())
}

#[test]
fn reset() {
    survives([Reply::Reset], "reset");
}

#[test]
fn stalled_before_or_inside_the_body() {
    survives([Reply::Stall(""), Reply::Stall("HTTP/1.1 200 OK\r\n\r\n# HELP")], "timed out");
}

#[test]
fn unauthorized() {
    survives([Reply::status(401, "")], "401");
}

#[test]
fn server_error_with_or_without_rows() {
    survives([Reply::status(500, other_body()), Reply::status(500, "")], "HTTP 500");
}

#[test]
fn nodata_under_any_status() {
    survives([500, 200].map(|status| Reply::status(status, "#nodata: due to unexpected failure")), "#nodata");
}

#[test]
fn html_or_binary() {
    survives([Reply::ok("<html>\nError 404 not found\n</html>"), Reply::ok([0x1f, 0x8b, 0, 0xff])], "HTML");
}

#[test]
fn empty() {
    survives([Reply::ok("")], "empty");
}

#[test]
fn cut_in_any_way() {
    let body = other_body();
    let middle = body.rfind("\nxpum_topology_link").unwrap();
    let short = raw(format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len() + 1));
    let unmeasured = raw(format!("HTTP/1.1 200 OK\r\n\r\n{}", &body[..middle + 40]));
    survives([short, unmeasured, Reply::ok(&body[..middle])], "is cut");
}

#[test]
fn rows_lost_to_overlapping_scrapes() {
    survives((0..40).map(|scrape| without_row(scrape / 2)), "63 of 64");
}

#[test]
fn xpumd_2() {
    survives([Reply::ok("# TYPE hw_gpu_info gauge\nhw_gpu_info{pci_bdf=\"0000:29:00.0\"} 1\n")], "xpumd 2");
}

#[test]
fn too_large_whether_stated_or_not() {
    survives([Reply::Endless, Reply::Stall("HTTP/1.1 200 OK\r\nContent-Length: 16777217\r\n\r\n")], "16 MiB");
}

#[test]
fn too_many_tiles() {
    let node = Node::new(257, 1, &[]);
    let rows: Vec<_> = (0..257).map(|card| node.row((0, 0), (card, 0), 4)).collect();
    survives([Reply::ok(rows.join("\n"))], "256 tiles");
}

#[test]
fn a_row_with_a_million_labels() {
    let labels: String = (0..1_000_000).map(|label| format!("l{label}=\"\",")).collect();
    survives([Reply::ok(format!("xpum_topology_link{{{labels}}} 1.0\n{}", other_body()))], "64 KiB");
}

#[test]
fn a_name_of_kilobytes() {
    let long = "x".repeat(2000);
    let counter = format!("xpum_{long}_errors_total{{type=\"uncorrectable\"}} 1.0\n{}", other_body());
    let card = other_body().replace("dev_name=\"", &format!("dev_name=\"{long}"));
    survives([Reply::ok(counter), Reply::ok(card)], "256 bytes");
}

#[test]
fn a_redirect_is_not_followed() {
    let elsewhere = Exporter::start(mesh(4));
    survives(
        [raw(format!("HTTP/1.1 302 X\r\nLocation: http://127.0.0.1:{}/\r\n\r\n", elsewhere.port))],
        "302",
    );
    assert_eq!(elsewhere.requests().len(), 0);
}

#[test]
fn a_restart_with_the_exporter_down_leaves_a_kept_file_until_it_expires() {
    let rig = Rig::new();
    let mut first = rig.start(&["--on-exit=keep", "--expiry=12"]);
    rig.wait_for_mesh(2);
    assert!(first.stop(Signal::TERM).success());
    let kept = rig.labels();

    let second = rig.start(&["--url", &format!("http://{}/metrics", free_address())]);
    second.wait_for_log("refused");
    let (of_hardware, rest) = kept.split_once("# +expiry-time=").unwrap();
    assert_contains(of_hardware, "intel.model=");
    wait_until(|| {
        let labels = rig.labels();
        assert!(labels == of_hardware || labels == kept);
        labels == of_hardware
    });
    let expiry = rest.lines().next().unwrap();
    assert!(humantime::parse_rfc3339(expiry).unwrap() <= std::time::SystemTime::now());
    assert_eq!(second.log().matches("reading failed").count(), 1);
}

#[test]
fn once_scrapes_up_to_three_times_to_settle_holes() {
    for (replies, scrapes) in [(vec![without_row(0), mesh(4)], 2), (vec![without_row(0)], 3)] {
        let exporter = Exporter::start(mesh(2));
        exporter.reply(replies);
        assert_contains(succeeds(&mut once(exporter.port)), "intel.count=4");
        assert_eq!(exporter.requests().len(), scrapes);
    }
    let exporter = Exporter::start(mesh(2));
    exporter.reply([without_row(0), without_row(1), without_row(1), mesh(4)]);
    assert_contains(fails(&mut once(exporter.port)), "overlapping");
}

#[test]
fn once_refuses_a_file_that_was_cut_after_its_first_topology_row() {
    let rig = Rig::new();
    let run = |body: &str| {
        write(rig.path("body.prom"), body);
        let mut command = sidecar();
        command.args(["--once", "--dst-file-path=-", "--from"]).arg(rig.path("body.prom"));
        command
    };
    for node in [Node::bridged_pairs(), Node::planes(2, 4)] {
        let body = node.body();
        let first_row = body.find("\nxpum_topology_link").unwrap() + 1;
        let cut = &body[..first_row + body[first_row..].find('\n').unwrap()];
        for cut in [cut, &format!("{cut}\n"), &cut[cut.find("\nxpum_").unwrap()..]] {
            assert_contains(fails(&mut run(cut)), "cut after its first topology row");
        }
        let rows = body.lines().filter(|line| !line.starts_with('#'));
        let (before, topology): (Vec<_>, Vec<_>) = rows.partition(|line| line.contains("_errors_total"));
        let topology = topology.into_iter().filter(|line| line.starts_with("xpum_topology_link"));
        let without_comments: Vec<_> = before.into_iter().chain(topology.take(2)).collect();
        assert_contains(fails(&mut run(&without_comments.join("\n"))), "cut after 2 of");
    }
    assert_contains(succeeds(&mut run(&Node::new(1, 1, &[]).body())), "intel.count=1");
}
