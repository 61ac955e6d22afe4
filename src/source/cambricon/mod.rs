//! Offers Cambricon's MLUs, under the names and ids of Cambricon's own plugin.

mod cndev;
mod discovery;

use std::{path::PathBuf, time::Instant};

use self::discovery::Discovery;
use crate::source::{
    prelude::*,
    sriov,
    tracker::{CardTracker, DriverCard, DriverScan, HealthPolicy},
};

const CONTROL_NODES: [&str; 2] = ["/dev/cambricon_ctl", "/dev/cambricon_gdr"];
/// Each of these is followed by the card's slot. Only the first exists for every card.
const CARD_NODES: [&str; 6] = [
    "/dev/cambricon_dev",
    "/dev/cambr-msgq:",
    "/dev/cambr-rpc:",
    "/dev/cmsg_ctrl",
    "/dev/commu",
    "/dev/cambricon_ipcm",
];
const CONSOLE_NODE: &str = "/dev/ttyMS";
const FUNCTION_NODES: [&str; 2] = ["/dev/cambricon_dev", "/dev/commu"];
const RPMSG: &str = "/dev/cambricon";

/// The keys of `source: cambricon`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    library: Option<PathBuf>,
    console: bool,
    rpmsg: bool,
    cnmon: Option<String>,
}

impl Source for Settings {
    const INFO: SourceInfo = SourceInfo {
        name: "cambricon",
        works_without_keys: true,
        is_default: true,
        has_cards: true,
        has_tiles: false,
        has_sriov: true,
        partitions: None,
        limits: &[LimitName::Split],
        order: None,
    };

    fn read(keys: &mut Keys, _: &CommonSettings) -> Option<Self> {
        let cnmon: Option<String> = keys.optional("cnmon");
        let is_absolute = cnmon.as_ref().is_none_or(|path| path.starts_with('/'));
        keys.check(is_absolute, "cnmon", "`cnmon` must be an absolute path");
        let [console, rpmsg] = ["console", "rpmsg"].map(|key| keys.optional(key) == Some(true));
        Some(Self { library: keys.optional("library"), console, rpmsg, cnmon })
    }

    fn scanner(&self, histories: &Histories) -> Box<dyn Scanner> {
        let tracker = CardTracker::new(histories.of(Self::INFO.name), HealthPolicy::default());
        Box::new(CambriconScanner { settings: self.clone(), discovery: Discovery::default(), tracker })
    }
}

impl Settings {
    fn common_edits(&self, host: &Host, scan: &mut Scan) -> ContainerEdits {
        let mut edits = host.existing_nodes(CONTROL_NODES);
        let rpmsg = self.rpmsg.then_some((RPMSG, Access::ReadWrite));
        let cnmon = self.cnmon.as_deref().map(|path| (path, Access::ReadOnly));
        for (path, access) in rpmsg.into_iter().chain(cnmon) {
            // For a missing path, the runtime would make a directory of that name on the host.
            if host.has(path) {
                edits.add_mount(path, path, access);
            } else {
                scan.warnings.push(format!("{path} is missing, so containers do not get it"));
            }
        }
        edits
    }
}

struct CambriconScanner {
    settings: Settings,
    discovery: Discovery,
    tracker: CardTracker,
}

impl Scanner for CambriconScanner {
    fn scan(&mut self, host: &Host, rule: &CommonSettings, watch: &mut PathWatch) -> Result<Scan> {
        let raw = self.discovery.query(host, self.settings.library.as_deref());
        let DriverScan { cards, links, widest_links, mut scan, .. } =
            self.tracker.update(host, rule, raw, Instant::now());
        // Without a driver, a change in /dev is no reason to load the library again.
        if cards.is_empty() {
            return Ok(scan);
        }
        watch.add(host.path("dev"));
        let name = rule.resource_name("cambricon.com/mlu", "cambricon.com/mlu-mem");
        let common_edits = self.settings.common_edits(host, &mut scan);
        let mut resource = Resource { links, common_edits, ..rule.resource(name, &MluConventions) };
        resource.set_widest_links(widest_links);
        for DriverCard { info, node_number: slot, .. } in cards {
            if !scan.matches_model(rule, &info, None) {
                continue;
            }
            let mut card = Device::new(info.clone(), CardId::Uuid(info.id), ContainerEdits::default());
            card.slot = slot;
            // A lost card whose slot another has taken has no nodes.
            let Some(slot) = slot else {
                resource.devices.push(card);
                continue;
            };
            if let Some(wanted) = rule.allocation.functions() {
                let count = sriov::count_functions(host, &card.info, wanted, &mut scan);
                card.functions = (1..=count).map(|index| function(host, &card, slot, index, count)).collect();
            } else {
                let nodes = CARD_NODES.into_iter().chain(self.settings.console.then_some(CONSOLE_NODE));
                card.edits = host.existing_nodes(nodes.map(|node| format!("{node}{slot}")));
                card.required_nodes.push(format!("{}{slot}", CARD_NODES[0]));
            }
            resource.devices.push(card);
        }
        scan.resources.push(resource.into());
        Ok(scan)
    }

    fn health_changed(&mut self) -> bool {
        self.discovery.health_changed()
    }
}

fn function(host: &Host, card: &Device, slot: u32, index: u32, count: u32) -> Device {
    let nodes = FUNCTION_NODES.map(|node| format!("{node}{slot}vf{index}"));
    let part = card
        .part(format!("{}--fake--{index}", card.info.id), Part { kind: PartKind::Function, index, count });
    Device { required_nodes: nodes[..1].to_vec(), edits: host.existing_nodes(nodes), ..part }
}

#[derive(Debug)]
struct MluConventions;

impl Conventions for MluConventions {
    fn unit_id(&self, id: &str, share: Option<u32>) -> String {
        share.map_or_else(|| id.into(), |share| format!("{id}-_-{}", u64::from(share) + 1))
    }

    /// Names each virtual function as a card, by its position, since Cambricon's runtime looks for cards.
    /// It skips the numbers of the container's whole cards.
    fn edit_container(&self, all: &[Selection], at: usize, edits: &mut ContainerEdits) {
        let is_mlu = |other: &&Selection| other.resource.source == all[at].resource.source;
        let whole = all.iter().filter(is_mlu).filter(|other| other.functions.is_empty());
        let slots: Vec<_> = whole.flat_map(|other| &other.devices).filter_map(|card| card.slot).collect();
        let earlier = all[..at].iter().filter(is_mlu).map(|other| other.functions.len()).sum();
        let positions = (0..).filter(|position| !slots.contains(position)).skip(earlier);
        for (function, position) in all[at].functions.iter().zip(positions) {
            for node in function.edits.host_nodes() {
                if let Some(kind) = FUNCTION_NODES.iter().find(|kind| node.starts_with(**kind)) {
                    edits.rename_node(node, &format!("{kind}{position}"));
                }
            }
        }
    }
}
