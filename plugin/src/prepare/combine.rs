//! Puts together what one container gets of several devices and resources, or says why it cannot have them all. No I/O.

use std::slice;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use linkmap::model::{ContainerEdits, Selection};

use super::{order, rdma};

/// Returns the edits that give a container exactly these devices, without those of a sharing runtime.
pub fn combine(all: &[Selection]) -> Result<ContainerEdits> {
    check_limits(all)?;
    let mut combined = ContainerEdits::default();
    for (at, selection) in all.iter().enumerate() {
        let resource = &selection.resource;
        let mut edits = resource.common_edits.clone();
        for device in selection.devices.iter().chain(&selection.functions) {
            if let Some(path) = edits.clash_with(&device.edits) {
                bail!(
                    "{} of {} would each be {path} in one container; ask for one of them in each container, or give each its own `mountPath`",
                    selection.device_ids(),
                    resource.name
                );
            }
            edits.merge(&device.edits);
        }
        resource.conventions.edit_container(all, at, &mut edits);
        order::add(selection, all, &mut edits);
        rdma::add(selection, all, &mut edits);
        if let Some(mib) = selection.memory_mib() {
            edits.set_env(&format!("{}_MIB", resource.variable()), mib.iter().join(","));
        }
        if let Some(what) = combined.clash_with(&edits) {
            bail!(
                "{} would each give one container another {what}; keep to one of them in each container",
                names(all)
            );
        }
        combined.merge(&edits);
    }
    Ok(combined)
}

/// Fails unless a container gets exactly its devices if it is given the edits of each resource by themselves.
///
/// The device plugin API asks for one resource at a time, and the kubelet keeps any one of two values.
pub fn check_separable(all: &[Selection]) -> Result<()> {
    let combined = combine(all)?;
    for selection in all {
        if let Some(what) = combined.lacks(&combine(slice::from_ref(selection))?) {
            bail!(
                "one container asks for {}, and the device plugin API cannot give it a {what} that covers both. \
                 Ask for them in separate containers, or offer them with `api: dra`",
                names(all)
            );
        }
    }
    Ok(())
}

/// Fails if a sharing runtime would take another of the container's cards for the one that it limits.
fn check_limits(all: &[Selection]) -> Result<()> {
    for (a, b) in all.iter().map(|selection| &selection.resource).tuple_combinations() {
        let limits = [a, b].iter().filter_map(|resource| resource.allocation.limit()).count();
        let is_one_vendor = a.source == b.source && a.source.works_without_keys;
        ensure!(
            limits == 0 || limits == 1 && !is_one_vendor,
            "a share with a `limit` cannot be in one container with other cards; ask for {} and {} in separate containers",
            a.name,
            b.name
        );
    }
    Ok(())
}

fn names(all: &[Selection]) -> String {
    all.iter().map(|selection| &selection.resource.name).join(" and ")
}
