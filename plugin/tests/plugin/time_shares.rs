//! `--manager`, against a manager played by the test.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
};

use inotify::{Inotify, WatchMask};
use itertools::Itertools;
use linkmap_tests::{
    assert_contains,
    process::{Process, fails},
    read, sample_sets, wait_for_text, wait_until, write,
};
use serde_json::json;

use crate::{Rig, file_rule};

#[test]
fn a_transcript_is_spoken_byte_for_byte_and_leaves_geminis_files() {
    for sample in sample_sets("vendors/kubeshare") {
        let transcript = read(sample.join("transcript.txt"));
        let side = |mark| transcript.lines().filter_map(move |line| line.strip_prefix(mark)).collect_vec();
        let (from_node, from_manager) = (side("> "), side("< "));
        let cards =
            from_node[1].split_terminator(',').map(|card| card.split_once(':').unwrap()).collect_vec();

        let (rig, listener) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        let devices = cards
            .iter()
            .rev()
            .map(|(id, mib)| json!({"id": id, "memory_mib": mib.parse::<u64>().unwrap()}))
            .collect_vec();
        write(rig.path("topology.json"), json!({"version": 1, "devices": devices}).to_string());
        let config = rig.path("root/kubeshare/scheduler/config");
        std::fs::create_dir_all(&config).unwrap();
        let mut inotify = Inotify::init().unwrap();
        inotify.watches().add(&config, WatchMask::CLOSE_WRITE).unwrap();

        let mut command = rig.command(&file_rule("share: {memory: 1Gi}"));
        command
            .args(["--manager", &listener.local_addr().unwrap().to_string()])
            .env("POD_NAME", &from_node[0]["hostname:".len()..]);
        let plugin = Process::start(command.env("KUBESHARE_SCHEDULER_IP", "192.0.2.17"));
        let accept = || {
            let stream = listener.accept().unwrap().0;
            assert_eq!(
                BufReader::new(&stream).lines().take(3).map(Result::unwrap).collect_vec(),
                from_node[..3]
            );
            stream
        };

        // An overlong line ends the connection, and it comes back.
        let _ = accept().write_all(&[b'x'; 200_000]);
        let mut stream = accept();
        writeln!(stream, "../../escaped::\nGPU-other::\nnonsense\n{}", from_manager.join("\n")).unwrap();
        let files = |root: &std::path::Path| {
            let both = cards.iter().flat_map(|(id, _)| {
                [format!("scheduler/config/{id}"), format!("scheduler/podmanagerport/{id}")]
            });
            both.chain(["library/schedulerIP.txt".into()]).map(|name| read(root.join(name))).collect_vec()
        };
        wait_until(|| files(&rig.path("root/kubeshare")) == files(&sample.join("node")));
        plugin.wait_for_log("not ours");
        assert!(!rig.path("root/kubeshare/escaped").exists() && !config.join("GPU-other").exists());

        let mut buffer = [0; 4096];
        let closed = inotify
            .read_events(&mut buffer)
            .unwrap()
            .map(|event| event.name.unwrap().to_str().unwrap().to_owned());
        assert_eq!(closed.unique().sorted().collect_vec(), cards.iter().map(|(id, _)| *id).collect_vec());

        // As Gemini's launcher does when it starts.
        write(config.join(cards[0].0), "0\n");
        wait_for_text(config.join(cards[0].0), "default/");
    }
}

#[test]
fn a_cut_or_impossible_table_changes_no_file_and_the_ports_are_announced_again_and_again() {
    let (rig, listener) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut command = rig.command(&file_rule("share: {memory: 1Gi}"));
    command.args(["--manager", &listener.local_addr().unwrap().to_string()]).env("POD_NAME", "plugin");
    let plugin = Process::start(&mut command);
    let ports = rig.path("root/kubeshare/scheduler/podmanagerport/gpu0");

    let mut stream = listener.accept().unwrap().0;
    let (longest, too_long) = ("p".repeat(47), "q".repeat(48));
    writeln!(stream, "gpu0:{longest} 0.5 1 1,:{longest} 50051,").unwrap();
    writeln!(stream, "gpu0:{longest} 0.5 1 1,{too_long} 0.5 1 1,:{longest} 50051,{too_long} 50052,").unwrap();
    writeln!(
        stream,
        "gpu0:a 0.6 1 1,b 0.6 1 1,:a 1,b 2,\ngpu0:a 0 1 1,b 0 1 1,:a 1,b 1,\ngpu0:a 0 1 1,:a 0,"
    )
    .unwrap();
    write!(stream, "gpu0:ns/p 0.5 1 1,:ns/p 500").unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    plugin.wait_for_log("the connection was closed");
    for cause in ["at most 47 bytes", "sum to more than 1", "a port twice", "the port 0"] {
        assert_contains(plugin.log(), cause);
    }

    wait_until(|| ports.exists());
    // As a launcher does that has just been restarted.
    let mut inotify = Inotify::init().unwrap();
    inotify.watches().add(&ports, WatchMask::CLOSE_WRITE).unwrap();
    for _ in 0..2 {
        wait_until(|| inotify.read_events(&mut [0; 1024]).is_ok());
    }
    assert_eq!(read(ports), format!("1\n{longest} 50051\n"));
}

#[test]
fn an_id_that_the_protocol_cannot_carry_is_refused_under_gemini_only() {
    let rig = Rig::new();
    write(
        rig.path("topology.json"),
        r#"{"version": 1, "devices": [{"id": "0000:3b:00.0", "memory_mib": 1024}]}"#,
    );
    let rule = |limit| file_rule(&format!("share: {{memory: 1Gi, limit: {limit}}}, assigned-by: linkmap"));
    assert_contains(fails(rig.command(&rule("gemini")).arg("check")), "cannot use the id \"0000:3b:00.0\"");
    assert_eq!(crate::check(&mut rig.command(&rule("none")))["errors"], json!([]));
}
