//! Starts and ends a program: its async runtime, its signals and its exit.

use std::{
    ffi::{OsStr, OsString},
    fs::OpenOptions,
    io::Write,
    os::unix::ffi::OsStrExt,
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, Result};
use tokio::{
    runtime::Runtime,
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

/// The kubelet shows this file's text in the container's status.
const TERMINATION_LOG: &str = "/dev/termination-log";

/// Runs `work` on one thread, and reports how it ended.
pub fn run(work: impl Future<Output = Result<()>>) -> ExitCode {
    let result = runtime().and_then(|runtime| {
        let result = runtime.block_on(work);
        // A call that hangs in a vendor's library must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    tracing::error!("{error:#}");
    record_fatal(&format!("{error:#}"));
    ExitCode::FAILURE
}

/// Runs `work` on a new thread, so that it and the caller's other tasks cannot hold each other up.
pub async fn on_own_thread<T: Send + 'static>(
    name: &str,
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T> {
    let (sender, result) = oneshot::channel();
    let run = || drop(sender.send(runtime().map(|runtime| runtime.block_on(work))));
    std::thread::Builder::new().name(name.into()).spawn(run).context("cannot start a thread")?;
    result.await.with_context(|| format!("the thread {name:?} has failed"))?
}

fn runtime() -> Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start the runtime")
}

/// Returns the command line of the container's first process, if that is another run of this program, as under `kubectl exec`.
pub(crate) fn service_args() -> Option<Vec<OsString>> {
    let line = std::fs::read("/proc/1/cmdline").ok().filter(|_| std::process::id() != 1)?;
    let words = line.strip_suffix(&[0])?.split(|&byte| byte == 0);
    let args: Vec<_> = words.map(|word| OsStr::from_bytes(word).to_owned()).collect();
    let program = std::env::args_os().next()?;
    (Path::new(args.first()?).file_name() == Path::new(&program).file_name()).then_some(args)
}

/// Leaves the reason for a failed run where `kubectl describe pod` shows it.
pub(crate) fn record_fatal(message: &str) {
    // The kubelet sets this variable in each container. A command that fails under `kubectl exec` is not why one ends.
    if std::env::var_os("KUBERNETES_SERVICE_HOST").is_none() || service_args().is_some() {
        return;
    }
    if let Ok(mut file) = OpenOptions::new().write(true).truncate(true).open(TERMINATION_LOG) {
        let _ = writeln!(file, "{message}");
    }
}

/// Starts listening for SIGTERM, SIGINT and SIGQUIT now. The future ends at the first of them.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let listen = |kind| signal(kind).context("cannot handle signals");
    let mut terminate = listen(SignalKind::terminate())?;
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut quit = listen(SignalKind::quit())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = quit.recv() => {}
        }
    })
}

/// Writes to standard output. A reader that has gone, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match std::io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Returns freed memory to the kernel. glibc would keep what a scrape or a scan has used, which can be a third of the
/// private memory.
pub fn release_memory() {
    #[cfg(target_env = "gnu")]
    {
        #[expect(unsafe_code, reason = "the function takes no pointer, and may be called at any time")]
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
        }
        malloc_trim(0);
    }
}
