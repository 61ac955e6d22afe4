//! Sets a container up for Cambricon's runtime for memory shares.

use anyhow::{Context, Result};
use itertools::Itertools;
use linkmap::model::{Access, ContainerEdits, Device};

use super::share::MemoryShare;

pub const NODE: &str = "/dev/cambricon-split";
pub const PROGRAM: &str = "/usr/bin/smlu-containerd";

/// Removes the devices that have no slot of their own, since the runtime would open another card for them.
pub fn remove_unusable(devices: &mut Vec<Device>) -> Vec<String> {
    let slots = devices.iter().filter(|device| device.info.healthy).filter_map(|device| device.slot).counts();
    let unusable = devices.extract_if(.., |device| {
        device.info.healthy && device.slot.is_none_or(|slot| slots.get(&slot) > Some(&1))
    });
    let reason = |device: Device| {
        format!(
            "`limit: split` cannot tell which card {} is; each node's name must end in its own slot, as in cambricon_dev3",
            device.info.id
        )
    };
    unusable.map(reason).collect()
}

pub fn apply(share: &MemoryShare, edits: &mut ContainerEdits) -> Result<()> {
    let card = share.selection.devices.first();
    let slot = card.and_then(|card| card.slot).context("the card's slot is unknown")?;
    edits.set_env("CAMBRICON_SPLIT_ENABLE", 1);
    edits.set_env("CAMBRICON_SPLIT_VISIBLE_DEVICES", slot);
    edits.set_env("CAMBRICON_SPLIT_MEMS", share.mib.iter().sum::<u64>() / 1024);
    edits.add_node(NODE, "rw");
    edits.add_mount(PROGRAM, PROGRAM, Access::ReadOnly);
    Ok(())
}
