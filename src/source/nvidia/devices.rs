//! Says what a container needs of one of NVIDIA's cards or MIG instances, and which resource has it.

use crate::{
    history::KnownPartition,
    source::{
        prelude::*,
        tracker::{DriverCard, resources::Vendor},
    },
};

/// Makes the devices of one scan.
pub struct Nvidia<'a> {
    pub host: &'a Host,
    pub cdi_kind: Option<&'a str>,
}

impl Vendor for Nvidia<'_> {
    const SIBLING_LANES: u32 = 0;

    fn device(&self, card: &DriverCard, instance: Option<&KnownPartition>, scan: &mut Scan) -> Device {
        let id = instance.map_or(&card.info.id, |instance| &instance.id);
        let instance_nodes = instance.into_iter().flat_map(|instance| instance.nodes.clone());
        // Where the driver runs in a container the nodes are not in /dev, and NVIDIA's runtime adds them.
        let nodes =
            card.node_number.into_iter().map(|minor| format!("/dev/nvidia{minor}")).chain(instance_nodes);
        let mut edits = self.host.existing_nodes(nodes.filter(|_| card.node_number.is_some()));
        if card.node_number.is_none() && card.info.healthy {
            scan.warnings.push(format!(
                "{id}: its minor number is unknown, so only NVIDIA's runtime can add its node"
            ));
        }
        edits.cdi_devices.extend(self.cdi_kind.map(|kind| format!("{kind}={id}")));
        Device::new(card.info.clone(), CardId::Uuid(card.info.id.clone()), edits)
    }

    fn mixed_name(&self, _: &DriverCard, instance: Option<&KnownPartition>) -> Option<String> {
        Some(format!("nvidia.com/mig-{}", instance?.profile.as_ref()?.replace('+', ".")))
    }
}
