//! Runs the programs under test.

use std::{
    ffi::OsStr,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tempfile::NamedTempFile;

use crate::{read, testdata, wait_for, wait_for_text};

/// Finds one of the workspace's programs, from the build that this test or benchmark is part of.
pub fn program(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "{} is missing; build the workspace first", path.display());
    path
}

/// Makes a command that finds neither the machine's cluster nor its drivers, and does not take itself for a container.
pub fn isolated(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for variable in ["NODE_NAME", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"] {
        command.env_remove(variable);
    }
    command.env("KUBECONFIG", "/dev/null").env("LD_LIBRARY_PATH", testdata("no-drivers"));
    command
}

/// Runs a command that must succeed, and gives its output.
#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{command:?}: {stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout
}

/// Runs a command that must fail without a panic, and gives its message.
#[track_caller]
pub fn fails(command: &mut Command) -> String {
    let mut process = Process::start(command);
    assert!(matches!(process.wait().code(), Some(1 | 2)), "{command:?}: {}", process.log());
    process.log()
}

/// Owns a child process, and kills it when dropped. A failing test prints its log.
pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let child = command.stdin(Stdio::null()).stderr(log.reopen().unwrap()).spawn().unwrap();
        Self { child, log }
    }

    /// Starts it with the chart's variables, as far as they bear on its memory. A backtrace maps half a MiB of tables.
    pub fn start_as_in_chart(command: &mut Command) -> Self {
        Self::start(command.env("MALLOC_ARENA_MAX", "1").env_remove("RUST_BACKTRACE"))
    }

    pub fn log(&self) -> String {
        read(&self.log)
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_for_text(&self.log, text);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(|| self.child.try_wait().unwrap(), Option::is_some).unwrap()
    }

    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }

    /// Reads a size from /proc/PID/status, such as VmRSS.
    pub fn mib(&self, field: &str) -> f64 {
        let status = read(format!("/proc/{}/status", self.child.id()));
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    /// Counts its open files and sockets.
    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }

    /// Returns its time on a CPU, user and system, over all live threads.
    pub fn cpu(&self) -> Duration {
        cpu_of(self.child.id())
    }
}

/// Returns any process's time on a CPU, user and system, over all live threads.
pub fn cpu_of(pid: u32) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let nanoseconds = |thread: std::fs::DirEntry| {
        read(thread.path().join("schedstat")).split(' ').next()?.parse::<u64>().ok()
    };
    Duration::from_nanos(threads.flatten().filter_map(nanoseconds).sum())
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- log of process {} ---\n{}", self.child.id(), self.log());
        }
    }
}
