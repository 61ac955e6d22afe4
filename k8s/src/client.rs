//! Connects to the API server, and explains its errors.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kube::{Client, Config};

const REQUEST_DEADLINE: Duration = Duration::from_secs(10);

/// Finds the API server as kubectl does, or from inside a pod. It sends nothing yet.
pub async fn connect() -> Result<Client> {
    let mut config =
        Config::infer().await.map_err(|error| anyhow!("no access to the API server: {error}"))?;
    config.connect_timeout = Some(Duration::from_secs(5));
    Client::try_from(config).context("cannot set up the API client")
}

/// Returns the 34 of an API server's version 1.34, if it states one. Managed clusters add a `+` to it.
pub async fn minor_version(client: &Client) -> Result<Option<u32>> {
    let version = in_time(async { client.apiserver_version().await.map_err(explain) }).await?;
    Ok(version.minor.trim_end_matches('+').parse().ok().filter(|_| version.major == "1"))
}

/// Gives one request its deadline.
pub(crate) async fn in_time<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(REQUEST_DEADLINE, request).await.context("the API server did not answer")?
}

/// The API server's refusal of a request.
#[derive(Debug, Default, serde::Deserialize, thiserror::Error)]
#[serde(default)]
#[error("{message}")]
pub struct ApiError {
    pub code: u16,
    message: String,
}

impl ApiError {
    pub const NOT_FOUND: u16 = 404;
    pub const CONFLICT: u16 = 409;
    pub const GONE: u16 = 410;
    pub const TOO_MANY_REQUESTS: u16 = 429;

    pub fn code_of(error: &anyhow::Error) -> Option<u16> {
        error.downcast_ref::<Self>().map(|refused| refused.code)
    }
}

pub(crate) fn explain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => ApiError { code: status.code, message: status.message }.into(),
        error => anyhow!("cannot reach the API server: {}", anyhow::Error::from(error).root_cause()),
    }
}
