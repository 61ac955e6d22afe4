use std::process::Command;

use linkmap_tests::{
    cluster::*,
    http::{Exporter, Reply},
    process::{Process, program},
    read, wait_for_text,
    xpum::Node,
};

// It is here for the right to mount.
cluster_test!(a_full_or_read_only_disk_leaves_the_old_labels_and_is_retried, NoCluster);
fn a_full_or_read_only_disk_leaves_the_old_labels_and_is_retried() {
    sh(&format!("mount -t tmpfs -o size=64k none {FEATURES}"));
    let file = format!("{FEATURES}/xpum-sidecar-labels.txt");
    let exporter = Exporter::on("127.0.0.1:29999", Reply::ok(Node::planes(2, 4).body()));
    let sidecar =
        Process::start(Command::new(program("linkmap-sidecar")).args(["-interval=1", "-startup-delay=0"]));
    let mut labels = wait_for_text(&file, "count=2");
    for (cards, harm, cause, mend) in [
        (3, "! cat /dev/zero >.filler", "no storage space", "rm .filler"),
        (4, "mount -o remount,ro .", "read-only", "mount -o remount,rw ."),
    ] {
        sh(&format!("cd {FEATURES}; {harm}"));
        exporter.reply([Reply::ok(Node::planes(cards, 4).body())]);
        sidecar.wait_for_log(&format!("labels.txt in {FEATURES}/.linkmap: {cause}"));
        assert_eq!(read(&file), labels);
        sh(&format!("cd {FEATURES}; {mend}"));
        labels = wait_for_text(&file, &format!("count={cards}"));
    }
}
