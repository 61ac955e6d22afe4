//! Offers NVIDIA's GPUs and their MIG instances, under the names and ids of NVIDIA's own plugin.

mod card;
mod checks;
mod devices;
mod discovery;
mod fabric;
mod labels;
mod mig;
mod nvml;

use std::{path::PathBuf, time::Duration};

use anyhow::{Error, ensure};
use serde::Deserialize;

pub use self::checks::DISPLAY_CARDS;
use self::{
    devices::Nvidia,
    discovery::{Discovery, NvmlSettings},
};
use crate::source::{
    prelude::*,
    tracker::{DriverCard, DriverScan, Recovery, resources},
};

const CONTROL_NODES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];
const IMEX_CHANNEL: &str = "/dev/nvidia-caps-imex-channels/channel0";
/// These XIDs are errors of one application, after which the card is fine for the next.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 94];

/// The keys of `source: nvidia`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    nvml: NvmlSettings,
    device_list: DeviceListStrategy,
    imex: bool,
}

/// Says how the container runtime is told which cards a container has.
#[derive(Clone, Debug, PartialEq, Eq)]
enum DeviceListStrategy {
    Variable,
    /// `cdi: true` adds CDI names of the kind nvidia.com/gpu.
    VariableAndCdi,
    /// `cdi-kind` leaves out NVIDIA_VISIBLE_DEVICES. In its CDI mode, NVIDIA's runtime would look a
    /// bare UUID up under its own default kind, and fail the container if that has no such device.
    CdiOnly(CdiKind),
}

impl Source for Settings {
    const INFO: SourceInfo = SourceInfo {
        name: "nvidia",
        works_without_keys: true,
        is_default: true,
        has_cards: true,
        has_tiles: false,
        has_sriov: false,
        partitions: Some(PartitionStrategy::Skip),
        limits: &[LimitName::Hami, LimitName::Vcuda, LimitName::Gemini],
    };

    fn read(keys: &mut Keys, _: &CommonSettings) -> Option<Self> {
        let nvml = NvmlSettings {
            library: keys.optional::<PathBuf>("library"),
            recovery: Recovery {
                ignored_xids: keys.optional("ignore-xids").unwrap_or(APPLICATION_XIDS.into()),
                quiet_time: Duration::from_secs(
                    keys.optional::<u32>("recover-after-seconds").unwrap_or(300).into(),
                ),
            },
        };
        let device_list = match (keys.optional("cdi"), keys.optional("cdi-kind")) {
            (cdi, Some(kind)) => {
                keys.check(
                    cdi != Some(false),
                    "cdi-kind",
                    "`cdi-kind` turns CDI on, so it cannot go with `cdi: false`",
                );
                DeviceListStrategy::CdiOnly(kind)
            }
            (Some(true), None) => DeviceListStrategy::VariableAndCdi,
            (Some(false) | None, None) => DeviceListStrategy::Variable,
        };
        Some(Self { nvml, device_list, imex: keys.optional("imex") == Some(true) })
    }

    fn scanner(&self, histories: &Histories) -> Box<dyn Scanner> {
        let history = histories.of(Self::INFO.name);
        Box::new(NvidiaScanner {
            discovery: Discovery::new(self.nvml.clone(), history),
            device_list: self.device_list.clone(),
            imex: self.imex,
        })
    }
}

struct NvidiaScanner {
    discovery: Discovery,
    device_list: DeviceListStrategy,
    imex: bool,
}

impl Scanner for NvidiaScanner {
    fn scan(&mut self, host: &Host, rule: &CommonSettings, _: &mut PathWatch) -> Result<Scan> {
        let DriverScan { mut cards, mut links, mut widest_links, mut scan } = self.discovery.scan(host, rule);
        cards.retain(|card| scan.matches_model(rule, &card.info, None));
        for card in cards.iter().filter(|card| card.partitions.is_some()) {
            // Instances cannot use NVLink, whatever the ports say.
            for links in [&mut links, &mut widest_links] {
                links.retain(|link| link.a != card.info.id && link.b != card.info.id);
            }
        }
        scan.facts.extend(labels::clique(&cards, &mut scan.warnings).map(|clique| (labels::CLIQUE, clique)));
        scan.vendor_labels = labels::of_feature_discovery(&cards, rule.partitions);
        if rule.partitions == PartitionStrategy::Mixed {
            skip_subdivided(&mut cards, &mut scan);
        }
        let (conventions, cdi_kind): (&dyn Conventions, _) = match &self.device_list {
            DeviceListStrategy::Variable => (&VisibleDevices, None),
            DeviceListStrategy::VariableAndCdi => (&VisibleDevices, Some("nvidia.com/gpu")),
            DeviceListStrategy::CdiOnly(kind) => (&NoVariable, Some(kind.0.as_str())),
        };
        let for_memory = if rule.allocation.replaces_kube_gpu() {
            "doslab.io/gpu-memory"
        } else {
            "nvidia.com/gpu-memory"
        };
        let name = rule.resource_name("nvidia.com/gpu", for_memory);
        let mut common_edits = control_nodes(host);
        if self.imex && !cards.is_empty() {
            add_imex_channel(host, &mut common_edits, &mut scan);
        }
        let usual = Resource {
            links,
            widest_links: Some(widest_links),
            common_edits,
            ..rule.resource(name, conventions)
        };
        resources::add(&mut scan, rule, usual, &cards, &Nvidia { host, cdi_kind });
        Ok(scan)
    }

    fn health_changed(&mut self) -> bool {
        self.discovery.health_changed()
    }
}

/// Gives a container the device nodes that all of NVIDIA's cards share.
pub(super) fn control_nodes(host: &Host) -> ContainerEdits {
    host.existing_nodes(CONTROL_NODES)
}

/// Gives a container the channel through which it shares memory with the cards of other nodes.
fn add_imex_channel(host: &Host, edits: &mut ContainerEdits, scan: &mut Scan) {
    if host.has(IMEX_CHANNEL) {
        edits.add_node(IMEX_CHANNEL, "rw");
        edits.set_env("NVIDIA_IMEX_CHANNELS", 0);
    } else {
        scan.warnings.push(format!("{IMEX_CHANNEL} is missing, so containers get no IMEX channel; the driver makes it with NVreg_CreateImexChannel0=1"));
    }
}

/// Names the cards to NVIDIA's runtime by their UUIDs.
#[derive(Debug)]
struct VisibleDevices;

impl Conventions for VisibleDevices {
    fn edit_container(&self, selection: &Selection, edits: &mut ContainerEdits) {
        edits.set_env("NVIDIA_VISIBLE_DEVICES", selection.device_ids());
    }
}

/// The `kind` of a CDI spec: a vendor and a class, such as nvidia.com/gpu.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
struct CdiKind(String);

impl TryFrom<String> for CdiKind {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphabetic())
                && part.ends_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        ensure!(
            text.split_once('/').is_some_and(|(vendor, class)| is_part(vendor) && is_part(class)),
            "invalid CDI kind {text:?}: it must be a vendor, a slash and a class, such as nvidia.com/gpu"
        );
        Ok(Self(text))
    }
}

/// Leaves out the compute instances that share a GPU instance, for which `mixed` has no resource.
fn skip_subdivided(cards: &mut [DriverCard], scan: &mut Scan) {
    for instances in cards.iter_mut().flat_map(|card| &mut card.partitions) {
        let skipped = instances
            .extract_if(.., |(instance, _)| instance.profile.as_deref().is_some_and(mig::is_subdivided));
        scan.warnings.extend(skipped.map(|(instance, _)| {
            format!(
                "{} is skipped: `partitions: mixed` needs compute instances that fill their GPU instance",
                instance.id
            )
        }));
    }
}
