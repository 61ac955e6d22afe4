//! Scrapes xpumanager's exporter.

use std::{
    error::Error,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use linkmap::input::{
    failure::{Cause, Failure},
    xpum::LineFilter,
};
use reqwest::{Client, StatusCode, Url, redirect};

use crate::{args::Input, tls};

const DEADLINE: Duration = Duration::from_secs(5);

/// The address and the credentials of xpumanager's exporter.
pub struct Exporter {
    pub url: Url,
    cert: Option<PathBuf>,
    unverified: bool,
    credentials: Option<PathBuf>,
    /// The client, with the PEM text that it trusts.
    client: Option<(Client, Option<String>)>,
    /// Keeps the last body, as far as it came, if a capture has asked for that.
    pub body: Option<Vec<u8>>,
}

impl Exporter {
    pub fn new(input: &Input) -> Result<Self> {
        let cert = input.cert().map(Path::to_owned);
        let secure = input.use_https || cert.is_some();
        let local = format!("http{}://127.0.0.1:{}/metrics", if secure { "s" } else { "" }, input.xpum_port);
        let mut url = input.url.clone().map_or_else(|| local.parse(), Ok)?;
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            "--url holds credentials, which would be logged; put them in --basic-auth-file"
        );
        ensure!(!secure || url.scheme() == "https", "--cert and --use-https need an https:// --url");
        if url.path() == "/" {
            url.set_path("/metrics");
        }
        let unverified = input.use_https && cert.is_none();
        if unverified {
            tracing::warn!("-use-https does not verify the server; pass -cert to have it verified");
        }
        tls::install_provider();
        Ok(Self {
            url,
            cert,
            unverified,
            credentials: input.basic_auth_file.clone(),
            client: None,
            body: None,
        })
    }

    pub async fn scrape(&mut self, mut filter: LineFilter) -> Result<LineFilter, Failure> {
        let mut request = self.client().map_err(|error| Cause::Tls.because(error))?.get(self.url.clone());
        if let Some(path) = &self.credentials {
            let (user, password) = credentials(path).map_err(|error| Cause::File.because(error))?;
            request = request.basic_auth(user, Some(password));
        }
        let mut response =
            request.send().await.map_err(|error| explain(&error, Cause::Connect, "no answer"))?;

        let status = response.status();
        if [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status) {
            return Err(Cause::Unauthorized.because(format!("HTTP {status}; check --basic-auth-file")));
        }
        if status != StatusCode::OK {
            filter.push(&response.chunk().await.ok().flatten().unwrap_or_default())?;
            return Err(match filter.no_data() {
                Some(failure) => Cause::NoData.because(format!("HTTP {status}: {failure}")),
                None => Cause::Status.because(format!("HTTP {status}")),
            });
        }

        LineFilter::check_size(response.content_length().unwrap_or(0))?;
        self.body.iter_mut().for_each(Vec::clear);
        while let Some(chunk) =
            response.chunk().await.map_err(|error| explain(&error, Cause::Cut, "the body is cut"))?
        {
            self.body.iter_mut().for_each(|body| body.extend_from_slice(&chunk));
            filter.push(&chunk)?;
        }
        Ok(filter)
    }

    fn client(&mut self) -> Result<Client> {
        let pem = self.cert.as_deref().map(linkmap::host::text::read).transpose()?;
        if let Some((client, _)) = self.client.as_ref().filter(|(_, trusted)| *trusted == pem) {
            return Ok(client.clone());
        }
        // The exporter closes an idle connection long before the next scrape.
        let builder =
            Client::builder().no_proxy().redirect(redirect::Policy::none()).pool_max_idle_per_host(0);
        let builder = match pem.as_deref().zip(self.cert.as_deref()) {
            Some((pem, path)) => builder.tls_backend_preconfigured(
                tls::trusting(pem).with_context(|| format!("cannot use {}", path.display()))?,
            ),
            None if self.unverified => builder.tls_danger_accept_invalid_certs(true),
            None if self.url.scheme() == "https" => builder,
            // Otherwise it would look for the system's certificates, and fail in an image without them.
            None => builder.tls_certs_only([]),
        };
        let client = builder.timeout(DEADLINE).build().context("cannot set up TLS; pass --cert")?;
        Ok(self.client.insert((client, pem)).0.clone())
    }
}

fn credentials(path: &Path) -> Result<(String, String)> {
    let text = linkmap::host::text::read(path)?;
    let pair =
        text.trim_matches(['\r', '\n']).split_once(':').filter(|(_, password)| !password.contains('\n'));
    let (user, password) =
        pair.with_context(|| format!("{} must hold one line, user:password", path.display()))?;
    Ok((user.to_owned(), password.to_owned()))
}

fn explain(error: &reqwest::Error, otherwise: Cause, what: &str) -> Failure {
    let root = innermost(error);
    if error.is_timeout() {
        Cause::Timeout.because(format!("timed out after {} s", DEADLINE.as_secs()))
    } else if root.is::<rustls::Error>() {
        Cause::Tls.because(format!("TLS failed: {root}; check -cert, and that the port serves HTTPS"))
    } else {
        otherwise.because(format!("{what}: {root}"))
    }
}

fn innermost<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    // An io::Error's `source` skips the error that it wraps.
    let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref).map(|inner| inner as _);
    wrapped.or(error.source()).map_or(error, innermost)
}
