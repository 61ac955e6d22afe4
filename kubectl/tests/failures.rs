//! The failures of `kubectl exec` that the testbed cannot bring about, from a script in kubectl's place.

use std::process::Command;

use linkmap_tests::{
    assert_contains,
    process::{fails, isolated, succeeds},
    write,
};
use serde_json::json;

#[test]
fn each_failure_names_the_pod_and_its_remedy_and_a_capture_goes_on_without_that_pod() {
    let directory = tempfile::tempdir().unwrap();
    let pod = |name: &str| {
        let labels = json!({"app.kubernetes.io/component": "plugin"});
        let container = json!({"name": "plugin", "image": "old:1", "command": ["/bin/linkmap-plugin"]});
        json!({
            "metadata": {"name": name, "namespace": "ns", "labels": labels},
            "spec": {"volumes": [{"hostPath": {}}], "containers": [container]},
            "status": {"containerStatuses": [{"name": "plugin", "state": {"running": {}}}]},
        })
    };
    write(directory.path().join("pods"), json!({"items": [pod("a"), pod("b")]}).to_string());
    let script = r#"#!/bin/sh
        case "$*" in
          get*) exec /bin/cat pods ;;
          "exec -n ns b"*) echo '{"entries": {"versions.json": {"text": ""}}, "missing": []}' ;;
          *) /bin/cat said >&2; exit 1 ;;
        esac"#;
    // Written by another process, or a child that this one forks meanwhile would keep it busy.
    write(directory.path().join("script"), script);
    succeeds(Command::new("install").args(["script", "kubectl"]).current_dir(&directory));
    let linkmap = |command: &str| {
        let mut linkmap = isolated(env!("CARGO_BIN_EXE_kubectl-linkmap"));
        linkmap.env("PATH", directory.path()).current_dir(&directory).args([command, "n"]);
        linkmap
    };

    for (said, remedy) in [
        ("command terminated with exit code 137", "memory limit"),
        (
            "error: unrecognized subcommand\n\nUsage: x\ncommand terminated with exit code 2",
            "Upgrade its image, old:1",
        ),
        ("error: You must be logged in to the server (Unauthorized)", "Check your login"),
        ("\x1b[2Jlog\nError from server: error dialing \x1b[2Jbackend", "Check that its node is Ready"),
    ] {
        write(directory.path().join("said"), said);
        let message = fails(&mut linkmap("status"));
        assert!(
            message.contains("ns/a") && message.contains(remedy) && !message.contains('\x1b'),
            "{message}"
        );
        let summary = succeeds(&mut linkmap("capture"));
        assert_contains(&summary, "Not captured: ");
        assert_contains(&summary, remedy);
    }
}
