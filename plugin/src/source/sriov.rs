//! Enabling a card's virtual functions through sysfs.

use std::{collections::HashSet, fs, path::Path};

use anyhow::{Context, Result, ensure};
use linkmap::pci::{Address, attribute};

use super::{Card, Scan};
use crate::{config::Share, host::Host};

#[derive(Default)]
pub struct Sriov {
    /// A count is recreated once a run at most, so as not to fight whoever changes it back.
    settled: HashSet<Address>,
}

impl Sriov {
    /// How many functions the card has afterwards. Problems become warnings.
    pub fn enable(&mut self, host: &Host, share: &Share, card: &Card, scan: &mut Scan) -> u32 {
        let (id, wanted) = (&card.device.id, share.sriov.unwrap_or(0));
        let result = card.device.pci.context("its PCI address is unknown").and_then(|address| {
            let directory = host.path(&format!("sys/bus/pci/devices/{address}"));
            let may_recreate = self.settled.insert(address) && share.recreate_vfs;
            let now = current(&directory, wanted)?;
            if now != wanted && now != 0 && !may_recreate {
                scan.warnings.push(format!(
                    "{id} keeps its {now} VFs instead of {wanted}, since they may be in use; \
                     to change them, drain the node and set `recreate-vfs: true`"
                ));
            } else if now != wanted && host.dry_run {
                scan.warnings
                    .push(format!("{id} has {now} VFs; the plugin would make it {wanted} and offer those"));
            } else if now != wanted {
                // The kernel refuses to go from one count to another directly.
                if now != 0 {
                    set(&directory, 0)?;
                }
                set(&directory, wanted)?;
                tracing::info!("enabled {wanted} VFs on {id}");
                return Ok(wanted);
            }
            Ok(now)
        });
        result.unwrap_or_else(|error| {
            scan.warnings.push(format!("{id} is skipped: {error:#}"));
            0
        })
    }
}

fn current(directory: &Path, wanted: u32) -> Result<u32> {
    let most: u32 = attribute(directory.join("sriov_totalvfs")).context("it has no SR-IOV")?;
    ensure!(wanted <= most, "it has at most {most} VFs, not {wanted}");
    attribute(directory.join("sriov_numvfs")).context("cannot read its sriov_numvfs")
}

fn set(directory: &Path, count: u32) -> Result<()> {
    let path = directory.join("sriov_numvfs");
    fs::write(&path, count.to_string())
        .with_context(|| format!("cannot write {}, which needs a writable /sys", path.display()))?;
    ensure!(attribute(&path) == Some(count), "{} does not read back as {count}", path.display());
    Ok(())
}
