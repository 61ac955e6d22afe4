//! Changes hardware to what an accepted config calls for, which today means enabling virtual functions.

use std::{collections::HashSet, fs, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use linkmap::{
    host::{Host, sysfs::attribute},
    model::{PhysicalId, Sharing},
    source::{Scan, sriov},
};

/// Says what provisioning did, or would do.
#[derive(Default)]
pub struct Provisioned {
    /// Is true if the hardware was written to, so that the scan is out of date.
    pub has_written: bool,
    /// Describes the change to each card that is not accepted yet.
    pub pending: Vec<(PhysicalId, String)>,
    pub warnings: Vec<String>,
}

/// Gives each card in `scan` its number of virtual functions, once it is `accepted` as the rule's.
/// Until then, the functions that would be destroyed are marked unhealthy, so that no pod gets one.
///
/// The functions of a `settled` card are not recreated again, so as not to fight whoever changes them back.
pub fn run(
    host: &Host,
    scan: &mut Scan,
    settled: &mut HashSet<PhysicalId>,
    accepted: &HashSet<PhysicalId>,
) -> Provisioned {
    let mut result = Provisioned::default();
    for resource in &mut scan.resources {
        let Sharing::Sriov { count, recreate, .. } = resource.allocation.sharing() else { continue };
        let wanted = count.get();
        for card in &mut Arc::make_mut(resource).devices {
            let id = &card.info.id;
            // The source has warned of a card that cannot have them.
            let Ok((path, now)) = sriov::read(host, &card.info, wanted) else { continue };
            let is_accepted = accepted.contains(&card.physical);
            let may_recreate = recreate && !settled.contains(&card.physical);
            settled.extend(is_accepted.then(|| card.physical.clone()));
            if now == wanted {
                continue;
            }
            if now != 0 && !may_recreate {
                result.warnings.push(format!(
                    "{id} keeps its {now} VFs instead of {wanted}, since they may be in use; \
                         to change them, drain the node and set `recreate-vfs: true`"
                ));
            } else if is_accepted {
                result.has_written = true;
                match change_count(&path, now, wanted) {
                    Ok(()) => tracing::info!("enabled {wanted} VFs on {id}"),
                    Err(error) => result.warnings.push(format!("{id} is skipped: {error:#}")),
                }
            } else {
                let change = format!("{id} has {now} VFs; the plugin would make it {wanted} and offer those");
                result.pending.push((card.physical.clone(), change));
                card.functions
                    .iter_mut()
                    .for_each(|function| function.withhold("its card's VFs are about to be recreated"));
            }
        }
    }
    result
}

fn change_count(path: &Path, now: u32, wanted: u32) -> Result<()> {
    // The kernel refuses to go from one count to another directly.
    for count in (now != 0).then_some(0).into_iter().chain([wanted]) {
        fs::write(path, count.to_string())
            .with_context(|| format!("cannot write {}, which needs a writable /sys", path.display()))?;
        ensure!(attribute(path) == Some(count), "{} does not read back as {count}", path.display());
    }
    Ok(())
}
