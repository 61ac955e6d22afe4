//! Sends the requests that linkmap makes on one kind of object.
//!
//! kube's own `Api` reads all of an object's metadata, and a page of objects as one. Whoever may create a pod
//! can then make the whole page unreadable.

use anyhow::{Context, Result};
use futures::{AsyncBufRead, AsyncReadExt};
use kube::{
    Client,
    api::{GetParams, ListParams, Patch, PatchParams, PostParams, WatchParams},
    core::{Request, request},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::client::{explain, in_time};

type HttpRequest = Result<http::Request<Vec<u8>>, request::Error>;

/// Stands for the objects of one kind, in one namespace or in all.
#[derive(Clone)]
pub struct Api {
    pub(crate) client: Client,
    request: Request,
}

impl Api {
    pub fn nodes(client: &Client) -> Self {
        Self::at(client, "/api/v1/nodes")
    }

    pub fn pods(client: &Client) -> Self {
        Self::at(client, "/api/v1/pods")
    }

    pub fn pods_in(client: &Client, namespace: &str) -> Self {
        Self::at(client, &format!("/api/v1/namespaces/{namespace}/pods"))
    }

    pub fn events_in(client: &Client, namespace: &str) -> Self {
        Self::at(client, &format!("/api/v1/namespaces/{namespace}/events"))
    }

    pub fn disruption_budgets(client: &Client) -> Self {
        Self::at(client, "/apis/policy/v1/poddisruptionbudgets")
    }

    pub fn resource_claims_in(client: &Client, namespace: &str) -> Self {
        Self::at(client, &format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims"))
    }

    pub fn resource_slices(client: &Client) -> Self {
        Self::at(client, "/apis/resource.k8s.io/v1/resourceslices")
    }

    pub(crate) fn workloads_in(client: &Client, namespace: &str, plural: &str) -> Self {
        Self::at(client, &format!("/apis/apps/v1/namespaces/{namespace}/{plural}"))
    }

    fn at(client: &Client, path: &str) -> Self {
        Self { client: client.clone(), request: Request::new(path) }
    }

    /// Returns the name of the kind, such as `pods`.
    pub(crate) fn plural(&self) -> &str {
        self.request.url_path.rsplit('/').next().unwrap_or_default()
    }

    pub async fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let json = in_time(self.text(self.request.get(name, &GetParams::default()))).await?;
        serde_json::from_str(&json).with_context(|| format!("cannot read {name}"))
    }

    /// Creates an object, and returns it as JSON.
    pub async fn create(&self, object: Value) -> Result<String> {
        in_time(self.text(self.request.create(&PostParams::default(), object.to_string().into()))).await
    }

    /// Returns an object as the API server would store it, and stores nothing.
    pub async fn dry_run_create(&self, object: Value) -> Result<String> {
        let params = PostParams { dry_run: true, ..PostParams::default() };
        in_time(self.text(self.request.create(&params, object.to_string().into()))).await
    }

    /// Applies a merge patch, and returns the patched object as JSON.
    pub async fn patch(&self, name: &str, patch: Value) -> Result<String> {
        // Looking for unknown fields in our own patch would cost the API server time at every bind.
        let params = PatchParams::default().validation_ignore();
        in_time(self.text(self.request.patch(name, &params, &Patch::Merge(patch)))).await
    }

    pub async fn patch_status(&self, name: &str, patch: Value) -> Result<()> {
        let request =
            self.request.patch_subresource("status", name, &PatchParams::default(), &Patch::Merge(patch));
        in_time(self.text(request)).await.map(drop)
    }

    pub async fn create_binding(&self, name: &str, binding: Value) -> Result<()> {
        let body = binding.to_string().into();
        let request = self.request.create_subresource("binding", name, &PostParams::default(), body);
        in_time(self.text(request)).await.map(drop)
    }

    /// Returns one page of a list as JSON. It has no deadline.
    pub(crate) async fn list(&self, params: &ListParams) -> Result<String> {
        self.text(self.request.list(params)).await
    }

    /// Starts a watch, whose body has one event on each line.
    pub(crate) async fn watch(
        &self,
        params: &WatchParams,
        version: &str,
    ) -> Result<impl AsyncBufRead + use<>> {
        in_time(self.stream(self.request.watch(params, version))).await
    }

    async fn stream(&self, request: HttpRequest) -> Result<impl AsyncBufRead + use<>> {
        self.client.request_stream(request?).await.map_err(explain)
    }

    async fn text(&self, request: HttpRequest) -> Result<String> {
        let mut body = Vec::new();
        let mut stream = Box::pin(self.stream(request).await?);
        stream.read_to_end(&mut body).await.context("the API server's answer broke off")?;
        Ok(String::from_utf8_lossy(&body).into_owned())
    }
}
