//! Loads the image that tests/cluster/run has built, and the others that the chart and the examples name.

use std::path::PathBuf;

use linkmap_tests::cluster::{scratch, sh};

pub const IMAGE: &str = concat!("docker.io/library/linkmap:", env!("CARGO_PKG_VERSION"));
/// The shell expands this to the image's archive.
const ARCHIVE: &str = "${LINKMAP_IMAGE:?use tests/cluster/run}";

/// Unpacks the image's files beside any that the test has put there, and gives their root.
pub fn image_root() -> PathBuf {
    let manifest = sh(&format!("tar -xOf {ARCHIVE} manifest.json"));
    let manifest: serde_json::Value = manifest.parse().unwrap();
    for layer in manifest[0]["Layers"].as_array().unwrap() {
        sh(&format!(
            "mkdir -p $TESTBED_STATE/image; tar -xOf {ARCHIVE} {layer} | tar -xC $TESTBED_STATE/image"
        ));
    }
    scratch("image")
}

/// Loads the image as it is, unless the test has added a fake driver, which NVIDIA's runtime would mount into it.
pub fn load_images() {
    if scratch("image/etc/fake-cards").exists() {
        sh(&format!("$TESTBED load-image {IMAGE} {} /usr/local/bin/linkmap-sidecar", image_root().display()));
    } else {
        sh(&format!("ctr -n k8s.io images import {ARCHIVE}"));
    }
    sh("$TESTBED load-image docker.io/library/busybox:1.37 $TESTBED_STATE/busybox /bin/sh");
}

pub fn load_scheduler_image() {
    sh(&format!(
        r#"root=$TESTBED_STATE/scheduler; install -D "$(command -v kube-scheduler)" $root/usr/local/bin/kube-scheduler
          cp -r {}/lib* $root # for the loader
          $TESTBED load-image kube-scheduler.local/stock:1 $root /usr/local/bin/kube-scheduler"#,
        image_root().display()
    ));
}
