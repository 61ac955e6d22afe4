//! Checks what `helm test` says of a release.

use linkmap_tests::{
    api_server::ApiServer,
    assert_contains,
    process::{fails, succeeds},
};
use serde_json::json;

use crate::Rig;

#[test]
fn a_release_passes_once_it_runs_somewhere_and_every_pod_is_current_and_ready() {
    let (rig, api) = (Rig::new(), ApiServer::start());
    let test = || {
        let mut command = rig.bare();
        let words =
            "test-release --namespace default --daemon-set a --daemon-set empty --deployment m --timeout 0";
        command.args(words.split(' ')).envs(api.env());
        command
    };
    let pods = |desired: u32, updated: u32, ready: u32| json!({"status": {"desiredNumberScheduled": desired, "updatedNumberScheduled": updated, "numberReady": ready}});
    api.apply("daemonsets/a", pods(0, 0, 0));
    api.apply("daemonsets/empty", pods(0, 0, 0));
    api.apply("deployments/m", json!({"spec": {"replicas": 1}, "status": {"updatedReplicas": 1}}));
    assert_contains(fails(&mut test()), "not ready: m;");
    api.apply("deployments/m", json!({"status": {"readyReplicas": 1}}));
    assert_contains(fails(&mut test()), "linkmap runs on no node");

    for unfinished in [pods(3, 3, 2), pods(3, 2, 3)] {
        api.apply("daemonsets/a", unfinished);
        assert_contains(fails(&mut test()), "not ready: a;");
    }
    api.apply("daemonsets/a", pods(3, 3, 3));
    assert_contains(succeeds(&mut test()), "a: of 3 pods, 3 are up to date and 3 are ready\n");
    api.apply("daemonsets/a", json!({"metadata": {"generation": 2}, "status": {"observedGeneration": 1}}));
    assert_contains(fails(&mut test()), "not ready: a;");
}
