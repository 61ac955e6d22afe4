//! Measures the plugin on a real kubelet: what it costs at rest, and how soon it reacts. Needs root.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use linkmap_tests::{
    cluster::*,
    dra,
    intel::{Gpu, four_max_1100},
    pci::rdma_beside,
    process::Process,
    read, wait_for, write,
};
use serde_json::json;

const I915: &str = "gpu.intel.com/i915";
const RUNS: usize = 7;
/// Idle threads have ended by this time. One that ends takes its CPU time out of the sum.
const THREADS_END: Duration = Duration::from_secs(12);

fn main() {
    in_cluster(|| {
        let root = scratch("root");
        four_max_1100().iter().for_each(|gpu| gpu.plug(&root));
        let intel = Process::start_as_in_chart(plugin(&["source: intel"]).arg("--root").arg(&root));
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
        let watching = Process::start_as_in_chart(plugin(&rules).arg("--watch-pods"));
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

        measure_eight_cards();
        measure_dra();

        Relay::start();
        let rule = format!("{}, assigned-by: linkmap", cards("example.com/assigned", 8, 1));
        let assigned = Process::start_as_in_chart(plugin(&[&rule]).env("KUBECONFIG", Relay::kubeconfig()));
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

fn measure_eight_cards() {
    let root = scratch("eight");
    (0..8).for_each(|at| drop(rdma_beside(&Gpu::new(at, at).plug_into_switch(&root), at)));
    for (api, ready) in [("device-plugin", "registered"), ("dra", "is offered through DRA")] {
        let rule = format!("source: intel, rdma: true, api: {api}");
        let intel = Process::start_as_in_chart(plugin(&[&rule]).arg("--watch-pods").arg("--root").arg(&root));
        intel.wait_for_log(ready);
        sleep(THREADS_END);
        (0..3).for_each(|_| at_rest(&format!("8 Intel and 8 RDMA, {api}"), &intel));
    }
}

fn measure_dra() {
    let rule = format!("{}, api: dra", cards("example.com/claimed", 2, 1));
    let claimed = Process::start_as_in_chart(&mut plugin(&[&rule]));
    create([dra::class_of("pair", "example.com/claimed"), dra::template("pair", dra::linked("pair", 2))]);
    create([dra::pod_from_template("c0", "pair")]);
    report("cards freed to a waiting pod's start", |run| {
        let holder = Pod::wait_for(&format!("c{run}"), "Running");
        create([dra::pod_from_template(&format!("c{}", run + 1), "pair")]);
        let next =
            wait_for(|| Pod::get(&format!("c{}", run + 1)), |pod| pod.message().contains("cannot allocate"));
        sleep(Duration::from_secs(3));
        sh(&format!("kubectl delete pod {} --wait=false", holder.name()));
        let (stopped, log) =
            (Instant::now(), format!("/var/log/pods/default_{}_{}/main/0.log", next.name(), next.uid()));
        time_until(|| claimed.log().contains(&format!("unprepared the claim default/{}-", holder.name())));
        let freed = stopped.elapsed();
        let started = time_until(|| read(&log).contains("READY=1"));
        println!("  the kubelet took {freed:.0?} to free the cards");
        started
    });

    let writes = || {
        sh(
            "kubectl get --raw /metrics | grep '^apiserver_request_total.*resource=\"resourceslices\"' | grep -Ev 'verb=\"(GET|LIST|WATCH)\"'",
        )
    };
    sleep(THREADS_END);
    let before = writes();
    create([pod("unrelated", "cpu", 0)]);
    for _ in 0..4 {
        at_rest("file, with DRA, after those pods", &claimed);
    }
    println!("{:<40} {}", "slice written in those 80 s", writes() != before);
    sh("kubectl delete pods --all");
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
        "{name:<40} private {:.2} MiB, RSS {:.1} MiB, {percent:.3}% of a core",
        plugin.mib("RssAnon"),
        plugin.mib("VmRSS")
    );
}
