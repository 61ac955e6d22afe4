//! Cambricon's MLUs, under the names and ids of Cambricon's own plugin.

use std::sync::Arc;

use anyhow::Result;
use linkmap::vendor::{Inventory, Probe, cambricon};

use super::{Card, Dialect, Function, Held, Pool, Scan, Source, Stamps, sriov::Sriov};
use crate::{
    config::Rule,
    grant::{Access, Grant},
    host::Host,
};

const CONTROL_NODES: [&str; 2] = ["/dev/cambricon_ctl", "/dev/cambricon_gdr"];
/// Each is followed by the card's slot. Only the first exists for every card.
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

pub struct Cambricon {
    rule: Arc<Rule>,
    host: Host,
    probe: cambricon::Cambricon,
    sriov: Sriov,
}

impl Cambricon {
    pub fn new(rule: Arc<Rule>, host: Host) -> Self {
        let probe = cambricon::Cambricon::new(host.root.clone(), rule.library.clone());
        Self { rule, host, probe, sriov: Sriov::default() }
    }

    fn existing(&self, paths: impl IntoIterator<Item = String>) -> Grant {
        Grant::of_nodes(paths.into_iter().filter(|path| self.host.has(path)))
    }

    fn common(&self, scan: &mut Scan) -> Grant {
        let mut grant = self.existing(CONTROL_NODES.map(String::from));
        let rpmsg = (self.rule.rpmsg == Some(true)).then_some((RPMSG, Access::ReadWrite));
        for (path, access) in
            rpmsg.into_iter().chain(self.rule.cnmon.as_deref().map(|path| (path, Access::ReadOnly)))
        {
            // The runtime would make a directory of that name on the host.
            if self.host.has(path) {
                grant.mount(path, path, access);
            } else {
                scan.warnings.push(format!("{path} is missing, so containers do not get it"));
            }
        }
        grant
    }

    fn equip(&mut self, card: &mut Card, scan: &mut Scan) {
        let (id, slot) = (card.device.id.clone(), card.number);
        let has = |node: &str, scan: &mut Scan| {
            let exists = self.host.has(node);
            scan.warnings.extend((!exists).then(|| format!("{id}: {node} is missing")));
            exists
        };
        if self.rule.share.sriov.is_none() {
            card.device.healthy &= has(&format!("{}{slot}", CARD_NODES[0]), scan);
            let console = (self.rule.console == Some(true)).then_some(CONSOLE_NODE);
            card.grant =
                self.existing(CARD_NODES.into_iter().chain(console).map(|node| format!("{node}{slot}")));
            return;
        }
        for number in 1..=self.sriov.enable(&self.host, &self.rule.share, card, scan) {
            let nodes = FUNCTION_NODES.map(|node| format!("{node}{slot}vf{number}"));
            let healthy = has(&nodes[0], scan);
            card.functions.push(Function {
                id: format!("{id}--fake--{number}"),
                healthy,
                grant: self.existing(nodes),
            });
        }
    }
}

impl Source for Cambricon {
    fn scan(&mut self, watch: &mut Stamps) -> Result<Scan> {
        let Inventory { topology, numbers, warnings, skipped, outage } = self.probe.read();
        let mut scan = Scan { pools: Vec::new(), warnings, skipped, outage };
        // Without a driver, a change in /dev is no reason to load the library again.
        if topology.devices.is_empty() {
            return Ok(scan);
        }
        watch.add(self.host.path("dev"));
        let name = self.rule.name_or("cambricon.com/mlu", "cambricon.com/mlu-mem");
        let mut pool =
            Pool { links: topology.links, common: self.common(&mut scan), ..Pool::new(name, &Mlu) };
        for (device, number) in topology.devices.into_iter().zip(numbers) {
            let mut card = Card { number, ..Card::new(device.clone(), device.id, Grant::default()) };
            if scan.selects(&self.rule, &card) {
                self.equip(&mut card, &mut scan);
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

#[derive(Debug)]
struct Mlu;

impl Dialect for Mlu {
    fn id(&self, card: &Card, share: Option<u32>) -> String {
        share.map_or_else(
            || card.device.id.clone(),
            |share| format!("{}-_-{}", card.device.id, u64::from(share) + 1),
        )
    }

    /// Cambricon's runtime looks for cards, so each function is named as one, by its position.
    fn complete(&self, held: &Held, grant: &mut Grant) {
        for (position, function) in held.functions.iter().enumerate() {
            for node in function.grant.nodes() {
                if let Some(kind) = FUNCTION_NODES.iter().find(|kind| node.starts_with(**kind)) {
                    grant.rename_node(node, &format!("{kind}{position}"));
                }
            }
        }
    }
}
