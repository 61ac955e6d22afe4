//! Says what a container needs of one of AMD's cards or partitions, and which resource has it.

use super::{
    Settings,
    card::{PRIMARY_NODE, node_paths},
    partitions::PROFILE,
};
use crate::{
    history::KnownPartition,
    source::{
        prelude::*,
        tracker::{DriverCard, resources::Vendor},
    },
};

/// All cards share this node, and compute through it.
pub const KFD: &str = "/dev/kfd";

impl Vendor for Settings {
    /// KFD gives two partitions of one card the bandwidth of about this many links.
    const SIBLING_LANES: u32 = 16;

    fn device(
        &self,
        host: &Host,
        card: &DriverCard,
        partition: Option<&KnownPartition>,
        _: &mut Scan,
    ) -> Device {
        // The nodes that a lost card had may be another's by now.
        let paths = match (card.node_number.filter(|_| !card.is_lost), partition) {
            (None, _) => Vec::new(),
            (Some(_), Some(partition)) => partition.nodes.clone(),
            (Some(render), None) => {
                node_paths(render, card.facts.get(PRIMARY_NODE).and_then(|number| number.parse().ok()))
            }
        };
        let id = card.info.pci.map_or_else(|| CardId::Uuid(card.info.id.clone()), CardId::Pci);
        // Computing does not need the primary node, and a Kubernetes node that is itself a container often has none.
        let required_nodes = paths.first().cloned().into_iter().chain([KFD.into()]).collect();
        // ROCm counts a container's cards as the driver found them, which is also how render nodes are numbered.
        Device {
            required_nodes,
            slot: card.node_number,
            ..Device::new(card.info.clone(), id, host.existing_nodes(paths))
        }
    }

    fn mixed_name(&self, card: &DriverCard, _: Option<&KnownPartition>) -> Option<String> {
        Some(format!("amd.com/{}", card.facts.get(PROFILE)?))
    }
}
