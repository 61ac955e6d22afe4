//! Devices that a topology file describes.

use std::sync::Arc;

use anyhow::Result;
use linkmap::topology::{Topology, file::TopologyFile};

use super::{Card, Plain, Pool, Scan, Source, Stamps};
use crate::{config::Rule, grant::Grant, host::Host};

pub struct File {
    pub rule: Arc<Rule>,
    pub host: Host,
}

impl Source for File {
    fn scan(&mut self, watch: &mut Stamps) -> Result<Scan> {
        let path = self.rule.file.clone().unwrap_or_default();
        watch.add(&path);
        let TopologyFile { topology, warnings } = Topology::load(&path)?;
        let file = path.canonicalize().unwrap_or(path);

        let mut scan = Scan { warnings, ..Scan::default() };
        let mut pool = Pool { links: topology.links, ..Pool::new(self.rule.name_or("", ""), &Plain) };
        for (device, number) in topology.devices.into_iter().zip(0..) {
            let (claim, grant) =
                (format!("{} in {}", device.id, file.display()), Grant::of_nodes(&device.paths));
            let card = Card { number, ..Card::new(device, claim, grant) };
            if scan.selects(&self.rule, &card) {
                let missing = card.grant.nodes().filter(|node| !self.host.has(node));
                scan.warnings.extend(missing.map(|node| {
                    format!("{}: {node} is missing, so its containers cannot start", card.device.id)
                }));
                pool.cards.push(card);
            }
        }
        scan.pools.push(pool);
        Ok(scan)
    }
}
