//! Lets a command ask the running plugins for the node's status.
//!
//! They know what a new scan would miss, such as a card that has vanished or the config that is in force. The sockets
//! are in `.linkmap/`, where a command finds them both in the pod and on the node. A plugin writes its answer as JSON
//! as soon as it has a connection, and reads nothing.

use std::{
    cmp::Reverse,
    convert::Infallible,
    fs::{self, Permissions},
    io::ErrorKind,
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use futures::FutureExt;
use itertools::Itertools;
use linkmap::{
    host::{atomic_file::make_directory, list_directory},
    state::StateDir,
};
use linkmap_daemon::retry::Retry;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::NodeStatus;
use crate::{
    holders::Holders,
    kubelet::socket::{self, Socket},
};

const DEADLINE: Duration = Duration::from_secs(5);
/// A plugin that has just started waits this long for its first scans, so that its answer has the cards.
const START_PATIENCE: Duration = Duration::from_secs(2);
/// The socket is made again within this time if someone has removed it.
const RECHECK: Duration = Duration::from_secs(10);

/// Answers each command that connects.
pub async fn serve(features_dir: &Path, holders: &Holders) -> Infallible {
    let directory = StateDir::path_in(features_dir);
    let mut retry = Retry::default();
    socket::remove_dead(&directory).await;
    loop {
        let Err(error) = listen(&directory, holders).await else { continue };
        retry.failed(format!("{error:#}; `status` and `cordon` will scan for themselves"));
        sleep(RECHECK).await;
    }
}

/// Listens until the socket has gone.
async fn listen(directory: &Path, holders: &Holders) -> Result<()> {
    make_directory(directory).with_context(|| format!("cannot make {}", directory.display()))?;
    let (socket, listener) =
        Socket::bind(directory.join(format!("{}{:08x}.sock", socket::PREFIX, fastrand::u32(..))))?;
    fs::set_permissions(&socket.0, Permissions::from_mode(0o600))?;
    while socket.0.exists() {
        if let Ok(accepted) = timeout(RECHECK, listener.accept()).await {
            let (stream, _) = accepted.context("cannot accept a command's connection")?;
            // A command that has left or does not read costs only its own answer.
            drop(timeout(DEADLINE, answer(stream, holders).boxed()).await);
        }
    }
    Ok(())
}

async fn answer(mut stream: UnixStream, holders: &Holders) -> Result<()> {
    drop(timeout(START_PATIENCE, holders.subscribe().wait_for(|now| now.inventory().is_complete)).await);
    let now = holders.refresh().await;
    let json = spawn_blocking(move || serde_json::to_vec(&NodeStatus::new(&now))).await??;
    Ok(stream.write_all(&json).await?)
}

/// Returns what the node's running plugins say together, or nothing if none answers.
pub async fn ask(features_dir: &Path) -> Option<NodeStatus> {
    let directory = StateDir::path_in(features_dir);
    let names = list_directory(&directory).unwrap_or_default().into_iter();
    let paths = names.filter(|name| socket::is_own(name)).map(|name| directory.join(name));
    let mut answers = Vec::new();
    for path in paths.sorted_by_key(|path| Reverse(path.metadata().and_then(|file| file.modified()).ok())) {
        match timeout(DEADLINE, read(&path)).await.context("it does not answer").flatten() {
            Ok(answer) => answers.extend(answer),
            Err(error) => tracing::warn!("cannot ask the plugin at {}: {error:#}", path.display()),
        }
    }
    answers.into_iter().reduce(NodeStatus::merge)
}

/// Returns one plugin's answer, or nothing if the socket is that of a plugin that was killed.
async fn read(path: &Path) -> Result<Option<NodeStatus>> {
    let mut stream = match UnixStream::connect(path).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Ok(None),
        stream => stream?,
    };
    let mut json = Vec::new();
    stream.read_to_end(&mut json).await?;
    Ok(Some(serde_json::from_slice(&json)?))
}
