//! The sidecar's binary, against real sockets and files.

mod amd;
mod card_filter;
mod fabric;
mod faults;
mod flags;
mod history;
mod https;
mod outages;
mod peers;
mod publishing;
mod samples;
mod show;
mod signals;
mod status;
mod turns;
mod vendor_labels;
mod vendors;

use std::{path::PathBuf, process::Command};

use linkmap_tests::{
    http::{Exporter, Reply},
    process::{Process, isolated},
    read, wait_for_text,
    xpum::Node,
};
use tempfile::TempDir;

const SIDECAR: &str = env!("CARGO_BIN_EXE_linkmap-sidecar");

/// Makes the command, with an empty directory of the test's own in place of the machine's root and of NFD's directory.
fn sidecar() -> Command {
    thread_local!(static EMPTY: TempDir = TempDir::new().unwrap());
    EMPTY.with(|empty| linkmap_tests::vendor::hide_mig_table(empty.path()));
    let mut command = isolated(SIDECAR);
    EMPTY.with(|empty| command.arg("--root").arg(empty.path()).arg("--features-dir").arg(empty.path()));
    command
}

/// One reading from `port`, printed.
fn once(port: u16) -> Command {
    let mut command = sidecar();
    command.args(["--once", "--dst-file-path", "-", &format!("-xpum-port={port}")]);
    command
}

fn mesh(cards: u32) -> Reply {
    Reply::ok(Node::planes(cards, 4).body())
}

/// An exporter with a mesh of two cards, and a directory for the labels.
struct Rig {
    exporter: Exporter,
    directory: TempDir,
}

impl Rig {
    fn new() -> Self {
        Self { exporter: Exporter::start(mesh(2)), directory: TempDir::new().unwrap() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn file(&self) -> PathBuf {
        self.path("labels.txt")
    }

    fn labels(&self) -> String {
        read(self.file())
    }

    fn args(&self) -> [String; 4] {
        let (port, file) = (self.exporter.port, self.file());
        [
            "-interval=1".into(),
            "-startup-delay=0".into(),
            format!("-xpum-port={port}"),
            format!("-dst-file-path={}", file.display()),
        ]
    }

    fn start(&self, args: &[&str]) -> Process {
        Process::start(sidecar().args(self.args()).args(args))
    }

    #[track_caller]
    fn wait_for_mesh(&self, cards: u32) -> String {
        wait_for_text(self.file(), &format!("intel.mesh-size={cards}\n"))
    }
}
