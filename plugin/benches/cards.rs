//! Measures both node programs at rest, with eight cards and eight network cards under `rdma: true`.
//!
//! `LINKMAP_PEER` names the directory of another build, which runs beside this one without that key. An argument
//! selects a source.

#[allow(dead_code)]
#[path = "../tests/plugin/kubelet.rs"]
mod kubelet;

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use itertools::Itertools;
use linkmap_tests::{
    amd::{Machine, address},
    http::{Exporter, Reply, free_address},
    intel::Gpu,
    pci::{Function, nvidia_cards, rdma_beside},
    process::{Process, isolated, program},
    vendor::{Driver, hide_mig_table},
    write,
    xpum::Node,
};

use self::kubelet::Kubelet;

/// This covers two of the things that are done once a minute.
const REST: Duration = Duration::from_secs(120);

fn main() {
    println!("{:<28} {:>10} {:>12}", "", "% at rest", "private MiB");
    let ours = program("linkmap-sidecar").with_file_name("");
    let builds = [Some(("", ours)), env::var_os("LINKMAP_PEER").map(|peer| ("peer's ", peer.into()))];
    let builds = builds.into_iter().flatten().collect_vec();
    for source in ["intel", "amd", "nvidia"] {
        if env::args().skip(1).all(|word| word.starts_with('-') || word == source) {
            measure(source, &builds);
        }
    }
}

fn measure(source: &str, builds: &[(&str, PathBuf)]) {
    // Like /sys, this is in memory.
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let root = directory.path();
    cards(source, root).iter().zip(0..).for_each(|(card, number)| drop(rdma_beside(card, number)));
    let exporter = Exporter::start(Reply::ok(Node { filler: 90, ..Node::planes(8, 4) }.body()));
    let driver =
        Driver::with("nvml", "", &format!("ok compute=9.0 pcie=16,16,4{}\n", " s".repeat(18)).repeat(8));

    let mut running = Vec::new();
    let mut kubelets = Vec::new();
    for (at, (owner, build)) in builds.iter().enumerate() {
        let own = |name: &str| root.join(format!("{name}{at}"));
        let rdma = owner.is_empty();
        write(
            own("config"),
            format!("resources: [{{source: {source}{}}}]", if rdma { ", rdma: true" } else { "" }),
        );
        fs::create_dir(own("features")).unwrap();
        kubelets.push(Kubelet::start(own("plugins")));
        let [mut plugin, mut sidecar] = ["plugin", "sidecar"].map(|name| {
            let mut command = isolated(build.join(format!("linkmap-{name}")));
            command.arg("--root").arg(root).arg("--features-dir").arg(own("features"));
            command.args(["--listen", &free_address()]).envs(driver.env()).env_remove("RUST_BACKTRACE");
            command
        });
        plugin.arg("--config").arg(own("config")).arg("--plugin-dir").arg(own("plugins"));
        sidecar.args(["--source", source, "--startup-delay=0", &format!("--xpum-port={}", exporter.port)]);
        running.push((format!("{source}, {owner}plugin"), Process::start_as_in_chart(&mut plugin)));
        running.push((
            format!("{source}, {owner}sidecar"),
            Process::start(sidecar.args(rdma.then_some("--rdma"))),
        ));
    }

    sleep(Duration::from_secs(15));
    let before = running.iter().map(|(_, process)| process.cpu()).collect_vec();
    sleep(REST);
    for ((title, process), before) in running.iter().zip(before) {
        assert!(!process.log().contains("WARN"), "{}", process.log());
        let percent = 100.0 * (process.cpu() - before).div_duration_f64(REST);
        println!("{title:<28} {percent:>10.3} {:>12.2}", process.mib("RssAnon"));
    }
}

/// Puts eight of the source's cards on a PCIe switch each.
fn cards(source: &str, root: &Path) -> [Function; 8] {
    hide_mig_table(root);
    match source {
        "intel" => std::array::from_fn(|at| {
            Gpu { tiles: 2, ..Gpu::new(at as u32, at as u32) }.plug_into_switch(root)
        }),
        "nvidia" => nvidia_cards(root),
        _ => {
            // The fake has no PCI tree, so the driver's files move aside for one.
            Machine::mi300x(root, &["SPX"; 8]);
            let bus = root.join("sys/bus/pci");
            fs::rename(bus.join("devices"), bus.join("cards")).unwrap();
            std::array::from_fn(|at| {
                let (address, driver) = (address(at), bus.join("drivers/amdgpu"));
                fs::remove_file(driver.join(&address)).unwrap();
                symlink(format!("../../cards/{address}"), driver.join(&address)).unwrap();
                Function::switch(root, at as u32).port(0).add(&address, "0x1002")
            })
        }
    }
}
