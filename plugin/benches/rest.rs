//! Measures the plugin's program: how a scan of /dev grows with its size, and what it costs at rest.
//!
//! `LINKMAP_PEER` names another build to measure in its place. An argument selects the rows whose titles have it.

#[allow(dead_code)]
#[path = "../tests/plugin/kubelet.rs"]
mod kubelet;

use std::{
    fs,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use linkmap_tests::{
    PATIENCE,
    intel::four_max_1100,
    process::{Process, Signal, isolated},
    wait_until, write,
};

use self::kubelet::Kubelet;

const NAME: &str = "example.com/node";
const REST: Duration = Duration::from_secs(30);

fn main() {
    println!(
        "{:<30} {:>12} {:>12} {:>12} {:>8} {:>9} {:>14}",
        "", "CPU ms/plug", "% at rest", "private MiB", "RSS MiB", "peak MiB", "after reloads"
    );
    measure("4 Intel cards", "source: intel", |root| four_max_1100().iter().for_each(|gpu| gpu.plug(root)));
    let rule = "source: dev, match: ^node";
    for count in [4000, 40_000] {
        let fill = |root: &Path| {
            (0..count).for_each(|at| fs::write(root.join(format!("dev/node{at}")), "").unwrap())
        };
        measure(&format!("{count} matches"), rule, fill);
    }
    let more: String =
        (1..8).map(|at| format!("}}, {{name: {NAME}{at}, source: dev, match: ^none{at}")).collect();
    let eight = format!("{rule}{more}");
    for (count, note, rules) in
        [(900, ", 8 rules", &*eight), (2000, "", rule), (20_000, "", rule), (20_000, ", 8 rules", &eight)]
    {
        measure(&format!("{count} directories{note}"), rules, |root| {
            write(root.join("dev/node"), "");
            (0..count).for_each(|at| fs::create_dir(root.join(format!("dev/other{at}"))).unwrap());
        });
    }
}

fn measure(title: &str, rule: &str, fill: impl Fn(&Path)) {
    if std::env::args().skip(1).any(|word| !word.starts_with('-') && !title.contains(&word)) {
        return;
    }
    // Like /dev, this is in memory.
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let root = directory.path();
    fs::create_dir(root.join("dev")).unwrap();
    fill(root);
    write(root.join("config.yaml"), format!("resources: [{{name: {NAME}, {rule}}}]"));
    let kubelet = Kubelet::start(root.join("plugins"));
    let mut command =
        isolated(std::env::var("LINKMAP_PEER").unwrap_or(env!("CARGO_BIN_EXE_linkmap-plugin").into()));
    for (flag, name) in [
        ("--root", ""),
        ("--config", "config.yaml"),
        ("--plugin-dir", "plugins"),
        ("--features-dir", "features"),
    ] {
        command.arg(flag).arg(root.join(name));
    }
    let plugin = Process::start_as_in_chart(&mut command);
    kubelet.wait_for_list(NAME);

    sleep(Duration::from_secs(2));
    let before = plugin.cpu();
    sleep(REST);
    let percent = 100.0 * (plugin.cpu() - before).div_duration_f64(REST);
    let [private, rss] = ["RssAnon", "VmRSS"].map(|field| plugin.mib(field));

    // A plug takes two scans, since a second change can hide behind the first, and one new list.
    let plug = |at| {
        let (lists, start) = (kubelet.lists(NAME).len(), Instant::now());
        write(root.join(format!("dev/node-new{at}")), "");
        while kubelet.lists(NAME).len() == lists && start.elapsed() < PATIENCE {
            sleep(Duration::from_millis(200));
        }
        sleep(Duration::from_secs(2));
    };
    let time_plug = |at| {
        let before = plugin.cpu();
        plug(at);
        (plugin.cpu() - before).as_secs_f64() * 1e3
    };
    let mut times: Vec<_> = (0..if rule.contains("dev") { 5 } else { 0 }).map(time_plug).collect();
    times.sort_by(f64::total_cmp);
    let median = times.get(2).map_or("-".into(), |time| format!("{time:.0}"));
    let peak = plugin.mib("VmHWM");

    // An edited rule scans beside the old one until the config is accepted.
    for at in (0..3).filter(|_| !times.is_empty()) {
        let edited = rule.replacen("^node", &format!("^node|^edit{at}"), 1);
        write(root.join("config.yaml"), format!("resources: [{{name: {NAME}, {edited}}}]"));
        plugin.signal(Signal::HUP);
        wait_until(|| plugin.log().matches("reloaded the config").count() > at);
        plug(times.len() + at);
    }
    println!(
        "{title:<30} {median:>12} {percent:>12.3} {private:>12.2} {rss:>8.1} {peak:>9.1} {:>14.1}",
        plugin.mib("VmHWM")
    );
}
