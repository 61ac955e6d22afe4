//! Serves /healthz, /readyz and /metrics.

use std::{
    collections::VecDeque,
    convert::Infallible,
    future::pending,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use hyper::{Response, StatusCode, header, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::oneshot,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::process::on_own_thread;

/// A connection is closed once this many newer ones have come, so that idle ones never keep a probe waiting.
const MAX_CONNECTIONS: usize = 256;
const MAX_HEADER_BYTES: usize = 64 << 10;
const DEADLINE: Duration = Duration::from_secs(5);
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Supplies a program's readiness and metrics.
pub trait Monitored: Send + Sync + 'static {
    /// Says whether the program is ready. The error says what is missing.
    fn ready(&self) -> Result<(), String>;

    /// Takes in that the kubelet has probed the program.
    fn note_probe(&self) {}

    /// Registers every metric, with its value as of now.
    fn metrics(&self, registry: &mut Registry);
}

pub async fn bind(address: SocketAddr) -> Result<TcpListener> {
    // Every interface of both families, or of IPv4 on a host without IPv6.
    let ipv4 =
        (address.ip() == Ipv6Addr::UNSPECIFIED).then(|| (Ipv4Addr::UNSPECIFIED, address.port()).into());
    let addresses: Vec<_> = [address].into_iter().chain(ipv4).collect();
    TcpListener::bind(&*addresses).await.with_context(|| format!("cannot listen on {address}"))
}

/// Binds the address now, so that a port in use stops the program at start. The returned future
/// serves the endpoints, on a thread of their own so that slow work elsewhere fails no probe.
pub async fn serve(
    address: Option<SocketAddr>,
    program: Arc<dyn Monitored>,
) -> Result<impl Future<Output = Result<Infallible>>> {
    let listener = match address {
        Some(address) => Some(bind(address).await?.into_std()?),
        None => None,
    };
    Ok(async move {
        let Some(listener) = listener else { return pending().await };
        let serve = async move {
            let listener = TcpListener::from_std(listener)?;
            // Dropping a connection's sender closes it.
            let newest = Mutex::new(VecDeque::new());
            let handle = |stream, _| {
                let (keep_open, closed) = oneshot::channel::<()>();
                let mut newest = newest.lock().unwrap_or_else(PoisonError::into_inner);
                newest.push_front(keep_open);
                newest.truncate(MAX_CONNECTIONS);
                answer(stream, program.clone(), closed)
            };
            Ok(accept(listener, MAX_CONNECTIONS + 1, handle).await)
        };
        on_own_thread("health", serve).await?
    })
}

/// Runs `handle` on each connection, at most `limit` at a time.
pub async fn accept<F>(
    listener: TcpListener,
    limit: usize,
    handle: impl Fn(TcpStream, SocketAddr) -> F,
) -> Infallible
where
    F: Future<Output = ()> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < limit => match accepted {
                Ok((stream, peer)) => drop(connections.spawn(handle(stream, peer))),
                // Out of file descriptors, most likely: trying again at once would spin.
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
            Some(ended) = connections.join_next() => {
                if let Err(error) = ended {
                    tracing::error!("a connection's task failed: {error}");
                }
            }
        }
    }
}

async fn answer(stream: TcpStream, program: Arc<dyn Monitored>, closed: oneshot::Receiver<()>) {
    let service = service_fn(|request| {
        let agent = request.headers().get(header::USER_AGENT);
        if agent.is_some_and(|agent| agent.as_bytes().starts_with(b"kube-probe/")) {
            program.note_probe();
        }
        std::future::ready(page(request.uri().path(), &*program))
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    tokio::select! {
        _ = timeout(DEADLINE, connection) => {}
        _ = closed => {}
    }
}

fn page(path: &str, program: &dyn Monitored) -> hyper::http::Result<Response<String>> {
    let typed = |content_type| Response::builder().header(header::CONTENT_TYPE, content_type);
    let plain = |status, text: &str| typed("text/plain").status(status).body(format!("{text}\n"));
    match path {
        "/healthz" => plain(StatusCode::OK, "ok"),
        "/readyz" => match program.ready() {
            Ok(()) => plain(StatusCode::OK, "ok"),
            Err(reason) => plain(StatusCode::SERVICE_UNAVAILABLE, &reason),
        },
        "/metrics" => {
            let mut registry = Registry::with_prefix("linkmap");
            let mut text = String::new();
            program.metrics(&mut registry);
            match encode(&mut text, &registry) {
                Ok(()) => typed(OPENMETRICS).body(text),
                Err(error) => plain(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
            }
        }
        _ => plain(StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics"),
    }
}
