//! NVIDIA's GPUs, under the names and ids of NVIDIA's own plugin.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use linkmap::vendor::{
    Inventory, Probe,
    nvidia::{self, Settings},
};

use super::{Card, Dialect, Held, Pool, Scan, Source, Stamps};
use crate::{
    config::{CdiKind, Rule},
    grant::Grant,
    host::Host,
};

const CONTROL_NODES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];

pub struct Nvidia {
    rule: Arc<Rule>,
    host: Host,
    probe: nvidia::Nvidia,
}

impl Nvidia {
    pub fn new(rule: Arc<Rule>, host: Host) -> Self {
        let default = Settings::default();
        let probe = nvidia::Nvidia::new(Settings {
            root: host.root.clone(),
            library: rule.library.clone(),
            ignored_xids: rule.ignore_xids.clone().unwrap_or(default.ignored_xids),
            quiet: rule
                .recover_after_seconds
                .map_or(default.quiet, |seconds| Duration::from_secs(seconds.into())),
        });
        Self { rule, host, probe }
    }
}

impl Source for Nvidia {
    fn scan(&mut self, _: &mut Stamps) -> Result<Scan> {
        let Inventory { topology, numbers, warnings, skipped, outage } = self.probe.read();
        let mut scan = Scan { pools: Vec::new(), warnings, skipped, outage };
        let memory =
            if self.rule.stands_in_for_kube_gpu() { "doslab.io/gpu-memory" } else { "nvidia.com/gpu-memory" };
        let name = self.rule.name_or("nvidia.com/gpu", memory);
        let cdi_kind = self.rule.cdi_kind.as_ref().map(CdiKind::as_str);
        let dialect: &dyn Dialect = if cdi_kind.is_some() { &CdiNamesOnly } else { &VisibleDevices };
        let cdi_kind = cdi_kind.or((self.rule.cdi == Some(true)).then_some("nvidia.com/gpu"));
        let mut pool =
            Pool { links: topology.links, common: control_nodes(&self.host), ..Pool::new(name, dialect) };
        for (device, number) in topology.devices.into_iter().zip(numbers) {
            // Where the driver runs in a container the node is not in /dev, and NVIDIA's runtime adds it.
            let mut grant =
                Grant::of_nodes(Some(format!("/dev/nvidia{number}")).filter(|node| self.host.has(node)));
            if let Some(kind) = cdi_kind {
                grant.cdi(format!("{kind}={}", device.id));
            }
            let card = Card { number, ..Card::new(device.clone(), device.id, grant) };
            if scan.selects(&self.rule, &card) {
                pool.cards.push(card);
            }
        }
        scan.pools.push(pool);
        Ok(scan)
    }

    fn has_news(&mut self) -> bool {
        self.probe.has_news()
    }
}

pub fn control_nodes(host: &Host) -> Grant {
    Grant::of_nodes(CONTROL_NODES.into_iter().filter(|node| host.has(node)))
}

/// Leaves out NVIDIA_VISIBLE_DEVICES. In its CDI mode, NVIDIA's runtime would look a bare UUID up
/// under its own default kind, and fail the container if that has no such device.
#[derive(Debug)]
struct CdiNamesOnly;

impl Dialect for CdiNamesOnly {}

/// Names the cards to NVIDIA's runtime by their UUIDs.
#[derive(Debug)]
struct VisibleDevices;

impl Dialect for VisibleDevices {
    fn complete(&self, held: &Held, grant: &mut Grant) {
        grant.env("NVIDIA_VISIBLE_DEVICES", held.card_ids());
    }
}
