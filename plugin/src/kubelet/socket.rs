//! Serves gRPC to the kubelet on Unix sockets, for both front ends that do.

use std::{
    convert::Infallible,
    fs,
    future::pending,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Error, Result, anyhow};
use linkmap::host::list_directory;
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{
    body::Body,
    codegen::http::{Request, Response},
    transport::Server,
};
use tower::util::BoxCloneService;

/// The name of each of linkmap's sockets starts with this.
pub const PREFIX: &str = "linkmap-";

/// Stands for any gRPC service, so that the program has only one copy of the server's code.
pub type GrpcService = BoxCloneService<Request<Body>, Response<Body>, Infallible>;

/// Removes a socket's file when it is dropped.
pub struct Socket(pub PathBuf);

impl Socket {
    pub fn bind(path: PathBuf) -> Result<(Self, UnixListener)> {
        let listener = UnixListener::bind(&path);
        let listener = listener
            .with_context(|| format!("cannot make a socket in {}", path.with_file_name("").display()))?;
        Ok((Self(path), listener))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Answers calls until the server fails.
pub async fn serve(service: GrpcService, listener: UnixListener) -> Error {
    // Only a server that can be shut down closes its connections when it is dropped.
    let serve =
        Server::builder().serve_with_incoming_shutdown(service, UnixListenerStream::new(listener), pending());
    serve.await.map_or_else(Into::into, |()| anyhow!("the server stopped"))
}

/// Says whether a file's name is that of one of linkmap's sockets.
pub fn is_own(name: &str) -> bool {
    name.starts_with(PREFIX) && name.ends_with(".sock")
}

/// Says whether a process listens on one of linkmap's sockets in `directory` that `is_wanted`. Those that a killed
/// process has left are removed on the way.
pub async fn is_any_live(directory: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<bool> {
    let mut found = false;
    for name in list_directory(directory)?.into_iter().filter(|name| is_own(name) && is_wanted(name)) {
        let path = directory.join(name);
        match UnixStream::connect(&path).await {
            Ok(_) => found = true,
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => drop(fs::remove_file(path)),
            Err(_) => {}
        }
    }
    Ok(found)
}

/// Removes the sockets that killed plugins have left. A directory that cannot be listed is reported by the first bind.
pub async fn remove_dead(directory: &Path) {
    drop(is_any_live(directory, |_| true).await);
}
