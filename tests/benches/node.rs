//! Measures the plugin on a real kubelet: what it costs at rest, and how soon it reacts. Needs root.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use linkmap_tests::{cluster::*, intel::four_max_1100, process::Process, read, write};
use serde_json::json;

const I915: &str = "gpu.intel.com/i915";
const RUNS: usize = 7;

fn main() {
    in_cluster(|| {
        let root = scratch("root");
        four_max_1100().iter().for_each(|gpu| gpu.plug(&root));
        let intel = Process::start(plugin(&["source: intel"]).arg("--root").arg(&root));
        wait_for_allocatable(I915, 4);
        at_rest("4 Intel cards", &intel);
        report("new kubelet.sock to registered", |_| {
            restart_kubelet(&intel);
            let log = intel.log();
            let line = log.lines().rfind(|line| line.contains(" registered ")).unwrap();
            let registered = humantime::parse_rfc3339(line.split(' ').next().unwrap()).unwrap();
            sleep(Duration::from_secs(2));
            registered.duration_since(modified(&format!("{PLUGINS}/kubelet.sock"))).unwrap()
        });
        at_rest("the same, after those restarts", &intel);
        drop(intel);

        let rules =
            [&*cards("example.com/accel", 2, 1), "source: dev, name: example.com/serial, match: ^ttyUSB"];
        let watching = Process::start(plugin(&rules).arg("--watch-pods"));
        wait_for_allocatable("example.com/accel", 2);
        report("hot-plug to the kubelet's checkpoint", |run| {
            sleep(Duration::from_millis(fastrand::u64(500..1000)));
            write(format!("/dev/ttyUSB{run}"), "");
            time_until(|| {
                read(format!("{PLUGINS}/kubelet_internal_checkpoint")).contains(&format!("ttyUSB{run}"))
            })
        });
        let has_label =
            |size| read(format!("{FEATURES}/linkmap-plugin.txt")).contains(&format!("free-mesh-size={size}"));
        report("pod created or deleted to label file", |run| {
            if run % 2 == 0 {
                create([pod("p", "example.com/accel", 2)]);
            } else {
                sh("kubectl delete pod p --force --grace-period=0");
            }
            time_until(|| has_label(run % 2 * 2))
        });
        at_rest("file and dev, with --watch-pods", &watching);
        drop(watching);

        Relay::start();
        let rule = format!("{}, assigned-by: linkmap", cards("example.com/assigned", 8, 1));
        let assigned = Process::start(plugin(&[&rule]).env("KUBECONFIG", Relay::kubeconfig()));
        wait_for_allocatable("example.com/assigned", 8);
        Relay::signal("STOP");
        report("admission while the API is silent", |run| {
            let mut pod = pod(&format!("q{run}"), "example.com/assigned", 1);
            pod["spec"]["nodeName"] = json!(NODE);
            create([pod]);
            time_until(|| assigned.log().matches(" gave ").count() > run)
        });

        let start = Instant::now();
        let _manager = manager(&[]);
        println!("{:<40} {:.0?}", "manager start to ready", start.elapsed());
    });
}

fn modified(path: &str) -> SystemTime {
    fs::metadata(path).unwrap().modified().unwrap()
}

fn time_until(holds: impl Fn() -> bool) -> Duration {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < linkmap_tests::PATIENCE);
        sleep(Duration::from_millis(5));
    }
    start.elapsed()
}

fn report(name: &str, measure: impl FnMut(usize) -> Duration) {
    let mut times: Vec<_> = (0..RUNS).map(measure).collect();
    times.sort();
    println!("{name:<40} median {:.0?}, worst {:.0?}", times[RUNS / 2], times[RUNS - 1]);
}

fn at_rest(name: &str, plugin: &Process) {
    let (before, period) = (plugin.cpu(), Duration::from_secs(20));
    sleep(period);
    let percent = 100.0 * (plugin.cpu() - before).div_duration_f64(period);
    println!(
        "{name:<40} RSS {:.1} MiB ({:.1} anonymous), {percent:.3}% of a core",
        plugin.mib("VmRSS"),
        plugin.mib("RssAnon")
    );
}
