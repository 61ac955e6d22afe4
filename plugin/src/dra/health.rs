//! Tells the kubelet each device's health, which it shows in the status of the pods that have the device.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::{
    sync::{SetOnce, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use super::{
    offer::{DeviceState, Offer},
    proto::health::{dra_resource_health_server::DraResourceHealth, *},
};
use crate::api_server::ApiAccess;

/// The kubelet takes a device's health to be unknown once it has heard nothing of it for 30 s.
const REPEAT: Duration = Duration::from_secs(10);

/// Implements the gRPC service for one socket.
pub struct HealthService {
    pub api: Arc<SetOnce<ApiAccess>>,
    pub offer: watch::Receiver<Arc<Offer>>,
    /// Ends the streams when the socket is given up.
    pub ended: CancellationToken,
}

#[tonic::async_trait]
impl DraResourceHealth for HealthService {
    type NodeWatchResourcesStream = BoxStream<'static, Result<HealthReport, Status>>;

    async fn node_watch_resources(
        &self,
        _: Request<WatchRequest>,
    ) -> Result<Response<Self::NodeWatchResourcesStream>, Status> {
        let pool = self.api.wait().await.node.clone();
        let mut offer = self.offer.clone();
        offer.mark_changed();
        let reports = stream::unfold((offer, pool), |(mut offer, pool)| async {
            timeout(REPEAT, offer.changed()).await.unwrap_or(Ok(())).ok()?;
            let report = report(&offer.borrow_and_update(), &pool);
            Some((Ok(report), (offer, pool)))
        });
        Ok(Response::new(reports.take_until(self.ended.clone().cancelled_owned()).boxed()))
    }
}

fn report(offer: &Offer, pool: &str) -> HealthReport {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
    let devices = offer.devices().map(|(_, device)| DeviceHealth {
        device: Some(DeviceName { pool_name: pool.into(), device_name: device.name.clone() }),
        health: match device.state {
            DeviceState::Healthy => Health::Healthy,
            DeviceState::Unhealthy | DeviceState::Gone => Health::Unhealthy,
            DeviceState::Withheld(_) => Health::Unknown,
        }
        .into(),
        last_updated_time: now,
    });
    HealthReport { devices: devices.collect() }
}
