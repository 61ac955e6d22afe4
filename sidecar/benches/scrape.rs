//! Measures the CPU and memory of the release binary while it scrapes once a second.
//!
//! `LINKMAP_BODY` names a saved /metrics body. `LINKMAP_PEER` names another sidecar, such as
//! Intel's, to measure in the same run. An argument selects the rows whose titles have it.

use std::{env, fs, process::Command, thread::sleep, time::Duration};

use linkmap_tests::{
    http::{Exporter, Reply},
    process::Process,
    xpum::Node,
};

const SCRAPES: u32 = 30;

fn main() {
    let generated = || Node { filler: 90, ..Node::planes(8, 4) }.body();
    let body = env::var_os("LINKMAP_BODY").map_or_else(generated, |path| fs::read_to_string(path).unwrap());
    let tenfold = [body.as_str(); 10].join("\n");
    let changing = |body: &str| {
        (0..SCRAPES + 9)
            .map(|n| Reply::ok(body.replace("src=\"direct\"", &format!("src=\"{n:06}\""))))
            .collect()
    };

    let ours = env!("CARGO_BIN_EXE_linkmap-sidecar");
    println!("binary: {} bytes; body: {} bytes", fs::metadata(ours).unwrap().len(), body.len());
    println!("{:<34} {:>13} {:>12} {:>9} {:>9}", "", "CPU ms/scrape", "private MiB", "RSS MiB", "peak MiB");
    measure("steady", ours, vec![Reply::ok(&body)]);
    measure("steady, body x 10", ours, vec![Reply::ok(&tenfold)]);
    measure("rows differ each time", ours, changing(&body));
    measure("rows differ each time, body x 10", ours, changing(&tenfold));
    if let Ok(peer) = env::var("LINKMAP_PEER") {
        measure("peer, steady", &peer, vec![Reply::ok(&body)]);
    }
}

fn measure(name: &str, program: &str, replies: Vec<Reply>) {
    if env::args().skip(1).any(|word| !word.starts_with('-') && !name.contains(&word)) {
        return;
    }
    let exporter = Exporter::start(Reply::Reset);
    exporter.reply(replies);
    let directory = tempfile::tempdir().unwrap();
    let sidecar = Process::start(Command::new(program).args([
        "-interval=1".into(),
        "-startup-delay=0".into(),
        format!("-xpum-port={}", exporter.port),
        format!("-tmp-dir-prefix={}", directory.path().display()),
        format!("-dst-file-path={}/labels.txt", directory.path().display()),
    ]));
    let cpu_after = |scrapes: u32| {
        exporter.wait_for_more_requests(scrapes as usize);
        sleep(Duration::from_millis(500));
        (sidecar.cpu(), exporter.requests().len())
    };
    let (start, end) = (cpu_after(3), cpu_after(SCRAPES));
    assert!(!sidecar.log().contains("failed"), "{}", sidecar.log());
    let cpu = (end.0 - start.0).as_secs_f64() * 1e3 / (end.1 - start.1) as f64;
    let [private, rss, peak] = ["RssAnon", "VmRSS", "VmHWM"].map(|field| sidecar.mib(field));
    println!("{name:<34} {cpu:>13.2} {private:>12.2} {rss:>9.1} {peak:>9.1}");
}
