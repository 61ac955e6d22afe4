use std::net::TcpStream;

use linkmap_tests::{
    assert_contains,
    http::{Reply, free_address, get},
    wait_for,
    xpum::Node,
};

use crate::{Rig, mesh};

#[test]
fn readiness_follows_the_labels_and_liveness_follows_nothing() {
    let (rig, address) = (Rig::new(), free_address());
    let link = r#"linkmap_link_lanes{a="gpu0",b="gpu1",card_a="card0",pci_a="0000:19:00.0",card_b="card1",pci_b="0000:29:00.0"}"#;
    let [whole, dead] = [8, 0].map(|lanes| format!("{link} {lanes}\n"));
    let wait_for_page = |path, status, text| {
        wait_for(|| get(&address, path), |page| page.0 == status && page.1.contains(text)).1
    };
    rig.exporter.reply([Reply::status(401, "")]);
    let sidecar = rig.start(&["--listen", &address, "--expiry=4", "--log-format=json"]);
    wait_for_page("/readyz", 503, "401");
    assert_eq!(get(&address, "/healthz").0, 200);

    rig.exporter.reply([mesh(2)]);
    wait_for_page("/readyz", 200, "ok");
    let metrics = wait_for_page("/metrics", 200, &whole);
    assert_contains(&metrics, r#"linkmap_card_fault{card="card1",pci="0000:29:00.0"} 0"#);
    assert_contains(&metrics, "linkmap_reading_failures_total{cause=\"timeout\"} 0\n");
    assert!(!metrics.contains("linkmap_reading_failures_total{cause=\"unauthorized\"} 0\n"));
    assert_contains(&metrics, "\nlinkmap_reading_age_seconds ");

    rig.exporter.reply([Reply::ok(Node::new(2, 2, &[]).body())]);
    let metrics = wait_for_page("/metrics", 200, &dead);
    assert_contains(&metrics, r#"linkmap_card_fault{card="card1",pci="0000:29:00.0"} 1"#);

    rig.exporter.reply([mesh(1)]);
    wait_for_page("/metrics", 200, r#"linkmap_card_fault{card="0000:29:00.0",pci="0000:29:00.0"} 1"#);

    rig.exporter.reply([Reply::status(500, "")]);
    sidecar.wait_for_log("expired without a good reading");
    assert_eq!(get(&address, "/readyz").0, 503);
    assert_eq!(get(&address, "/healthz").0, 200);
    for line in sidecar.log().lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).unwrap()["message"].is_string());
    }
}

#[test]
fn idle_connections_make_way_for_a_probe() {
    let (rig, address) = (Rig::new(), free_address());
    let _sidecar = rig.start(&["--listen", &address]);
    wait_for(|| get(&address, "/healthz").0, |&status| status == 200);
    let idle: Vec<_> = (0..300).map(|_| TcpStream::connect(&address).unwrap()).collect();
    assert_eq!(get(&address, "/healthz").0, 200);

    // Had the probe waited for their deadline, the hundredth would be closed too.
    let is_open = |stream: &TcpStream| stream.set_nonblocking(true).and(stream.peek(&mut [0])).is_err();
    assert_eq!([is_open(&idle[0]), is_open(&idle[100])], [false, true]);
}
