//! A stand-in for the kubelet's DRA manager, driven from plain threads.

use std::path::{Path, PathBuf};

use itertools::Itertools;
use linkmap_plugin::{
    dra::proto::{
        health::{HealthReport, WatchRequest},
        registration::{
            InfoRequest, PluginInfo, RegistrationStatus, registration_client::RegistrationClient,
        },
        v1::{Claim, Claims, Device, dra_plugin_client::DraPluginClient},
    },
    kubelet::proto::connect,
};
use linkmap_tests::wait_for;
use tokio::runtime::Handle;
use tonic::{Streaming, transport::Channel};

/// A connection to one driver.
pub struct DraKubelet {
    runtime: Handle,
    channel: Channel,
    pub socket: PathBuf,
}

impl DraKubelet {
    /// Waits for a driver that listens in `directory`, and takes the newest.
    pub fn find(directory: &Path, runtime: &Handle) -> Self {
        let newest = || {
            let socket = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).max()?;
            Some((runtime.block_on(connect(&socket)).ok()?, socket))
        };
        let (channel, socket) = wait_for(newest, Option::is_some).unwrap();
        Self { runtime: runtime.clone(), channel, socket }
    }

    /// Asks what the driver is, and accepts it unless there is an `error`. Like the real one, it gives the socket's
    /// path as the authority.
    pub fn register(&self, error: &str) -> PluginInfo {
        let origin = format!("http://{}", self.socket.to_str().unwrap().replace('/', "%2F"));
        let mut client = RegistrationClient::with_origin(self.channel.clone(), origin.parse().unwrap());
        let info = self.runtime.block_on(client.get_info(InfoRequest {})).unwrap().into_inner();
        let status = RegistrationStatus { plugin_registered: error.is_empty(), error: error.into() };
        self.runtime.block_on(client.notify_registration_status(status)).unwrap();
        info
    }

    /// Prepares the claims with these names, which are their UIDs too.
    pub fn prepare_all(&self, names: &[&str]) -> Vec<Result<Vec<Device>, String>> {
        let mut client = DraPluginClient::new(self.channel.clone());
        let mut results =
            self.runtime.block_on(client.node_prepare_resources(claims(names))).unwrap().into_inner().claims;
        let results = names.iter().map(|name| results.remove(*name).unwrap());
        results
            .map(|result| if result.error.is_empty() { Ok(result.devices) } else { Err(result.error) })
            .collect()
    }

    pub fn prepare(&self, name: &str) -> Result<Vec<Device>, String> {
        self.prepare_all(&[name]).remove(0)
    }

    /// Returns the error, which is empty on success.
    pub fn unprepare(&self, name: &str) -> String {
        let mut client = DraPluginClient::new(self.channel.clone());
        self.runtime.block_on(client.node_unprepare_resources(claims(&[name]))).unwrap().into_inner().claims
            [name]
            .error
            .clone()
    }

    /// Returns a way to read each next report, as the start of each device's name with its health.
    pub fn watch_health(&self, version: &str) -> impl FnMut() -> String {
        let mut client = tonic::client::Grpc::new(self.channel.clone());
        let path = format!("/{version}.DRAResourceHealth/NodeWatchResources").parse().unwrap();
        let mut reports: Streaming<HealthReport> = self.runtime.block_on(async {
            client.ready().await.unwrap();
            let request = tonic::Request::new(WatchRequest {});
            client
                .server_streaming(request, path, tonic_prost::ProstCodec::default())
                .await
                .unwrap()
                .into_inner()
        });
        move || {
            let devices = self.runtime.block_on(reports.message()).unwrap().unwrap().devices;
            let names = devices
                .iter()
                .map(|report| report.device.as_ref().unwrap().device_name.split('-').next().unwrap());
            names.zip(&devices).map(|(name, device)| format!("{name}={:?}", device.health())).join(" ")
        }
    }
}

fn claims(names: &[&str]) -> Claims {
    let claim =
        |name: &&str| Claim { namespace: "default".into(), uid: name.to_string(), name: name.to_string() };
    Claims { claims: names.iter().map(claim).collect() }
}
