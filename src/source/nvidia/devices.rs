//! Says what a container needs of one of NVIDIA's cards or MIG instances, and which resource has it.

use super::Settings;
use crate::{
    history::KnownPartition,
    source::{
        prelude::*,
        tracker::{DriverCard, resources::Vendor},
    },
};

impl Vendor for Settings {
    const SIBLING_LANES: u32 = 0;

    fn device(
        &self,
        host: &Host,
        card: &DriverCard,
        instance: Option<&KnownPartition>,
        scan: &mut Scan,
    ) -> Device {
        let id = instance.map_or(&card.info.id, |instance| &instance.id);
        let instance_nodes = instance.into_iter().flat_map(|instance| instance.nodes.clone());
        // Where the driver runs in a container the nodes are not in /dev, and NVIDIA's runtime adds them.
        let nodes =
            card.node_number.into_iter().map(|minor| format!("/dev/nvidia{minor}")).chain(instance_nodes);
        let mut edits = host.existing_nodes(nodes.filter(|_| card.node_number.is_some()));
        if card.node_number.is_none() && card.info.healthy {
            scan.warnings.push(format!(
                "{id}: its minor number is unknown, so only NVIDIA's runtime can add its node"
            ));
        }
        let cdi_kind = self.cdi_kind.as_ref().map_or("nvidia.com/gpu", |kind| &kind.0);
        edits.cdi_devices.extend(self.cdi.then(|| format!("{cdi_kind}={id}")));
        Device::new(card.info.clone(), CardId::Uuid(card.info.id.clone()), edits)
    }

    fn mixed_name(&self, _: &DriverCard, instance: Option<&KnownPartition>) -> Option<String> {
        Some(format!("nvidia.com/mig-{}", instance?.profile.as_ref()?.replace('+', ".")))
    }
}
