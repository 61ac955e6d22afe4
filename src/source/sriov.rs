//! Reads a card's SR-IOV state from sysfs. Only the plugin's provisioning step changes it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::{
    host::{Host, sysfs::attribute},
    model::DeviceInfo,
    source::scan::Scan,
};

/// Returns the file that holds the card's number of virtual functions, and that number.
/// It fails if the card cannot have the `wanted` number.
pub fn read(host: &Host, card: &DeviceInfo, wanted: u32) -> Result<(PathBuf, u32)> {
    let address = card.pci.context("its PCI address is unknown")?;
    let path = host.path(&format!("sys/bus/pci/devices/{address}/sriov_numvfs"));
    let most: u32 = attribute(path.with_file_name("sriov_totalvfs")).context("it has no SR-IOV")?;
    ensure!(wanted <= most, "it has at most {most} VFs, not {wanted}");
    let count = attribute(&path).context("cannot read its sriov_numvfs")?;
    Ok((path, count))
}

/// Returns how many virtual functions the card has now. A problem becomes a warning, and counts as none.
pub fn count_functions(host: &Host, card: &DeviceInfo, wanted: u32, scan: &mut Scan) -> u32 {
    let warn = |error: &anyhow::Error| scan.warnings.push(format!("{} is skipped: {error:#}", card.id));
    read(host, card, wanted).inspect_err(warn).map_or(0, |(_, count)| count)
}
