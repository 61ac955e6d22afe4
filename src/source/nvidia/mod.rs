//! Offers NVIDIA's GPUs and their MIG instances, under the names and ids of NVIDIA's own plugin.

mod card;
mod checks;
mod devices;
mod discovery;
mod fabric;
mod labels;
mod mig;
mod nvml;
pub mod plugin_config;
mod port_errors;

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Error, ensure};
use itertools::Itertools;
use serde::Deserialize;

pub use self::checks::DISPLAY_CARDS;
use self::{discovery::Discovery, plugin_config::Extras};
use crate::{
    model::OrderVariables,
    source::{
        prelude::*,
        tracker::{CardTracker, DriverCard, DriverScan, HealthPolicy, resources},
    },
};

/// The device nodes that all of NVIDIA's cards share.
pub(super) const CONTROL_NODES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];
const IMEX_CHANNEL: &str = "/dev/nvidia-caps-imex-channels/channel0";
/// These XIDs are errors of one application, after which the card is fine for the next.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 94];

/// The keys of `source: nvidia`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    library: Option<PathBuf>,
    policy: HealthPolicy,
    /// Whether a container gets the CDI names of its cards. Their kind is nvidia.com/gpu, or else `cdi_kind`.
    cdi: bool,
    /// `cdi-kind` leaves out NVIDIA_VISIBLE_DEVICES. In its CDI mode, NVIDIA's runtime would look a
    /// bare UUID up under its own default kind, and fail the container if that has no such device.
    cdi_kind: Option<CdiKind>,
    imex: bool,
    extras: Extras,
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
        order: Some(OrderVariables {
            list: "CUDA_VISIBLE_DEVICES",
            fixed: &[("CUDA_DEVICE_ORDER", "PCI_BUS_ID")],
        }),
    };

    fn read(keys: &mut Keys, _: &CommonSettings) -> Option<Self> {
        let library = keys.optional("library");
        let ignored_xids = keys.optional("ignore-xids").unwrap_or(APPLICATION_XIDS.into());
        let quiet_seconds: u32 = keys.optional("recover-after-seconds").unwrap_or(300);
        let ignores_fabric = keys.optional("fabric-check") == Some(false);
        let policy = HealthPolicy {
            ignored_xids,
            ignores_fabric,
            quiet_time: Duration::from_secs(quiet_seconds.into()),
        };
        let cdi = keys.optional("cdi");
        let cdi_kind: Option<CdiKind> = keys.optional("cdi-kind");
        let cdi = cdi.unwrap_or(cdi_kind.is_some());
        let conflict = "`cdi-kind` turns CDI on, so it cannot go with `cdi: false`";
        keys.check(cdi || cdi_kind.is_none(), "cdi-kind", conflict);
        let imex = keys.optional("imex") == Some(true);
        Some(Self { library, policy, cdi, cdi_kind, imex, extras: Extras::default() })
    }

    fn scanner(&self, histories: &Histories) -> Box<dyn Scanner> {
        let tracker = CardTracker::new(histories.of(Self::INFO.name), self.policy.clone());
        let discovery = Discovery::new(self.library.clone(), tracker);
        Box::new(NvidiaScanner { settings: self.clone(), discovery })
    }
}

struct NvidiaScanner {
    settings: Settings,
    discovery: Discovery,
}

impl Scanner for NvidiaScanner {
    fn scan(&mut self, host: &Host, rule: &CommonSettings, _: &mut PathWatch) -> Result<Scan> {
        let mut found = self.discovery.scan(host, rule);
        let DriverScan { cards, links, widest_links, has_unknown_card, scan } = &mut found;
        cards.retain(|card| scan.matches_model(rule, &card.info, None));
        for card in cards.iter().filter(|card| card.partitions.is_some()) {
            // Instances cannot use NVLink, whatever the ports say.
            let is_elsewhere = |link: &Link| link.a != card.info.id && link.b != card.info.id;
            links.retain(is_elsewhere);
            widest_links.retain(is_elsewhere);
            scan.possible_links.iter_mut().for_each(|links| links.retain(is_elsewhere));
        }
        scan.facts.extend(labels::clique(cards, &mut scan.warnings).map(|clique| (labels::CLIQUE, clique)));
        scan.vendor_labels = labels::of_feature_discovery(cards, rule.partitions);
        scan.unknown_labels.extend(labels::unknown(cards, *has_unknown_card, rule.partitions));
        if rule.partitions == PartitionStrategy::Mixed {
            skip_subdivided(cards, scan);
        }
        let conventions: &dyn Conventions =
            if self.settings.cdi_kind.is_some() { &NoVariable } else { &VisibleDevices };
        let for_memory = if rule.allocation.replaces_kube_gpu() {
            "doslab.io/gpu-memory"
        } else {
            "nvidia.com/gpu-memory"
        };
        let name = rule.resource_name("nvidia.com/gpu", for_memory);
        let mut common_edits = host.existing_nodes(CONTROL_NODES);
        if self.settings.imex && !cards.is_empty() {
            add_imex_channel(host, &mut common_edits, scan);
        }
        let usual = Resource { common_edits, ..rule.resource(name, conventions) };
        let mut scan = resources::offer(&self.settings, host, rule, usual, found);
        let extras = &self.settings.extras;
        scan.warnings.extend_from_slice(&extras.warnings);
        for resource in scan.resources.iter_mut().map(Arc::make_mut) {
            extras.apply(resource);
            if extras.requires_imex && !host.has(IMEX_CHANNEL) {
                let reason = format!("`imex.required` is set, and {IMEX_CHANNEL} is missing");
                resource.devices.iter_mut().for_each(|device| device.withhold(&reason));
            }
        }
        Ok(scan)
    }

    fn health_changed(&mut self) -> bool {
        self.discovery.health_changed()
    }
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
    fn edit_container(&self, all: &[Selection], at: usize, edits: &mut ContainerEdits) {
        let named = all.iter().filter(|other| other.resource.conventions == all[at].resource.conventions);
        edits.set_env("NVIDIA_VISIBLE_DEVICES", named.map(Selection::device_ids).join(","));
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
        let reason = "`partitions: mixed` needs compute instances that fill their GPU instance";
        scan.warnings.extend(skipped.map(|(instance, _)| format!("{} is skipped: {reason}", instance.id)));
    }
}
