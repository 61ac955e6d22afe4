//! Measures how many pods a second the real scheduler places.

use std::{
    collections::HashSet,
    fs::File,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{PATIENCE, cluster::*, process::Process, read, wait_until};

/// Lists the scheduler's limits on API requests that are measured, each with its `clientConnection`.
pub fn request_limits() -> [(&'static str, Value); 2] {
    [
        ("its default 50 requests a second", json!({})),
        ("no request limit", json!({"qps": 5000, "burst": 5000})),
    ]
}

/// Deletes every pod, at once.
pub fn delete_pods() {
    sh("kubectl delete --raw '/api/v1/namespaces/default/pods?gracePeriodSeconds=0'");
}

/// Returns the rate for these pods, whose names start with `name`. They wait for a scheduler of that name, so
/// creating them is not part of the time.
pub fn measure(name: &str, mut pods: Vec<Value>, mut settings: Value) -> f64 {
    pods.iter_mut().for_each(|pod| pod["spec"]["schedulerName"] = name.into());
    settings["profiles"] = json!([{"schedulerName": name}]);
    let count = pods.len();
    create(pods);
    let mut watch = Command::new("kubectl");
    watch.args(["get", "pods", "--watch-only", "--field-selector=spec.nodeName!=", "-o", "name"]);
    let _watch = Process::start(watch.stdout(File::create(scratch("bound")).unwrap()));
    sleep(Duration::from_secs(3));
    configure_scheduler(settings);

    let bound =
        || read(scratch("bound")).lines().filter(|line| line.contains(name)).collect::<HashSet<_>>().len();
    wait_until(|| bound() > 0);
    let (start, already) = (Instant::now(), bound());
    while bound() < count {
        assert!(
            start.elapsed() < 3 * PATIENCE,
            "the watch saw {} of {count} pods bound, and these have no node:\n{}",
            bound(),
            sh("kubectl get pods --field-selector=spec.nodeName= -o name")
        );
        sleep(Duration::from_millis(20));
    }
    (count - already) as f64 / start.elapsed().as_secs_f64()
}

pub fn median<const N: usize>(mut rates: [f64; N]) -> f64 {
    rates.sort_by(f64::total_cmp);
    rates[N / 2]
}
