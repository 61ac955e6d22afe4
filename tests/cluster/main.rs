//! The real programs, on a real kubelet and scheduler. tests/cluster/run runs these.

/// A test that gets a cluster of its own. That has a real node, unless a variant of `Needs` follows the name.
macro_rules! cluster_test {
    ($name:ident) => {
        cluster_test!($name, Node);
    };
    ($name:ident, $needs:ident $(($gates:ident))?) => {
        mod $name {
            use linkmap_tests::cluster::{Needs, in_testbed};

            #[test]
            #[ignore = "needs root and a cluster: use tests/cluster/run"]
            fn test() {
                in_testbed(Needs::$needs $((super::$gates))?, super::$name);
            }
        }
    };
}

mod accidents;
mod assigned;
mod chart;
mod dra;
mod manager;
mod plugin;
mod preemption;
mod sidecar;

use std::path::{Path, PathBuf};

use linkmap_tests::{
    cluster::{Pod, scratch, sh},
    intel::four_max_1100,
};

const ACCEL: &str = "example.com/accel";
const MEMORY: &str = "example.com/memory";
const I915: &str = "gpu.intel.com/i915";

/// It reads like /dev/zero.
fn make_node(path: &Path) {
    sh(&format!("mknod {} c 1 5", path.display()));
}

/// A root with a faked /sys, and the cluster's own /dev.
fn root_with_intel_cards() -> PathBuf {
    let root = scratch("root");
    for gpu in four_max_1100() {
        gpu.write_sysfs(&root);
        gpu.write_dev(Path::new("/"), make_node);
    }
    std::os::unix::fs::symlink("/dev", root.join("dev")).unwrap();
    root
}

/// The cards with 24 lanes between them are the third and fourth on the bus: card10 and card1.
#[track_caller]
fn assert_has_the_wide_pair(pod: &Pod) {
    let live_links = "for link in by-path/*; do if test -L $link -a -c $link; then echo $link; fi; done";
    let nodes = sh(&format!(
        "kubectl exec {} -- sh -c 'cd /dev/dri; head -c1 card1 >/dev/null && echo * $({live_links})'",
        pod.name()
    ));
    let by_path = ["39", "49"]
        .map(|bus| format!("by-path/pci-0000:{bus}:00.0-card by-path/pci-0000:{bus}:00.0-render"));
    assert_eq!(nodes.trim(), format!("by-path card1 card10 renderD150 renderD159 {}", by_path.join(" ")));
}
