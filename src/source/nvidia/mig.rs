//! Lists the MIG instances of a card, with the names that NVIDIA's own plugin gives their sizes.

use std::{collections::HashMap, fs};

use anyhow::{Context, Result};
use nvml_wrapper::{
    Device as Gpu,
    error::{NvmlError, nvml_sym, nvml_try},
};

use super::nvml;
use crate::{
    history::KnownPartition,
    host::Host,
    model::{Part, PartKind},
    source::tracker::{RawDevice, check_id},
};

const CAPABILITIES: &str = "/proc/driver/nvidia-caps/mig-minors";
/// A card has no more instances than this, and a GPU instance no more compute instances.
const MAX_INSTANCES: u32 = 8;
/// Maps NVML's numbers of GPU instance profiles to what their names end in.
const SUFFIXES: [(&[u32], &str); 4] =
    [(&[7, 8], "+me"), (&[10, 11, 12, 17], "+gfx"), (&[13, 14], "-me"), (&[15, 16], "+me.all")];
const MISSING_RIGHT: &str = "NVML denies access to its MIG instances. The container needs to be privileged, as the chart \
     makes it where the rule states `partitions`. SYS_ADMIN and NVIDIA_MIG_MONITOR_DEVICES=all suffice only outside the \
     mode jit-cdi of NVIDIA's toolkit 1.18.0 to 1.20.0";

/// Maps a capability, such as `gpu0/gi1/access`, to the number of its node.
type Capabilities = HashMap<String, u32>;

/// Returns the index of the partition with these ids. A container reaches an instance by them, whatever its UUID.
pub fn index(gpu_instance: u32, compute_instance: u32) -> Option<u32> {
    let first = gpu_instance.checked_mul(MAX_INSTANCES)?;
    (compute_instance < MAX_INSTANCES).then(|| first + compute_instance)
}

/// Says whether a profile is that of a compute instance that has only some of its GPU instance, as `1c.3g.20gb` is.
pub fn is_subdivided(profile: &str) -> bool {
    profile.contains("c.")
}

/// Adds the instances to a card that is in MIG mode. If any query fails, the earlier ones stay in force.
pub fn add_to(card: &mut RawDevice, gpu: &Gpu, capabilities: &Capabilities, warnings: &mut Vec<String>) {
    match list(gpu, capabilities) {
        Ok(instances) => card.partitions = Some(instances),
        Err(error) if matches!(error.downcast_ref(), Some(NvmlError::NoPermission)) => {
            card.missing_right = Some(MISSING_RIGHT.into())
        }
        Err(error) => warnings.push(format!("{}: cannot list its MIG instances: {error:#}", card.info.id)),
    }
}

fn list(gpu: &Gpu, capabilities: &Capabilities) -> Result<Vec<KnownPartition>> {
    // This needs the right too. Without that, the list below would just lack the instances.
    let card_bytes = nvml::total_memory(gpu)?;
    let mut instances = Vec::new();
    for place in 0..gpu.mig_device_count()?.min(MAX_INSTANCES * MAX_INSTANCES) {
        match gpu.mig_device_by_index(place) {
            Err(NvmlError::NotFound | NvmlError::InvalidArg) => {}
            instance => instances.push(describe(gpu, &instance?, card_bytes, capabilities)?),
        }
    }
    Ok(instances)
}

fn describe(
    gpu: &Gpu,
    instance: &Gpu,
    card_bytes: u64,
    capabilities: &Capabilities,
) -> Result<KnownPartition> {
    let id = instance.uuid()?;
    let attributes = instance.attributes()?;
    let (gi, ci) = instance_ids(instance)?;
    // Drivers before 470 put slashes between the card's UUID and the two ids.
    check_id(id.replace('/', "-"))?;
    let slices = attributes.gpu_instance_slice_count;
    let compute_slices = attributes.compute_instance_slice_count;
    let suffix = match profile_suffix(gpu, gi) {
        Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound | NvmlError::NotSupported) => {
            let name = instance.name()?;
            SUFFIXES.iter().map(|(_, suffix)| *suffix).find(|suffix| name.ends_with(suffix)).unwrap_or("")
        }
        suffix => suffix?,
    };
    let compute = if compute_slices == slices { String::new() } else { format!("{compute_slices}c.") };
    let mib = attributes.memory_size_mb;
    let gigabytes = nominal_gigabytes(mib, card_bytes);

    let gpu_instance = format!("gpu{}/gi{gi}", gpu.minor_number()?);
    let nodes = [format!("{gpu_instance}/access"), format!("{gpu_instance}/ci{ci}/access")];
    let nodes = nodes.iter().filter_map(|name| capabilities.get(name));
    let index = index(gi, ci).context("an instance has no ids")?;
    Ok(KnownPartition {
        id,
        part: Part { kind: PartKind::Partition, index, count: 0 },
        profile: Some(format!("{compute}{slices}g.{gigabytes}gb{suffix}")),
        // The compute instances of one GPU instance share its memory.
        memory_mib: mib.saturating_mul(compute_slices.into()).checked_div(slices.into()),
        nodes: nodes.map(|minor| format!("/dev/nvidia-caps/nvidia-cap{minor}")).collect(),
    })
}

/// Returns the size in a profile's name: the instance's eighths of the card, rounded up, times the card's GiB.
fn nominal_gigabytes(instance_mib: u64, card_bytes: u64) -> u64 {
    let eighths = instance_mib.saturating_mul(8 << 20).div_ceil(card_bytes.max(1));
    eighths.saturating_mul(card_bytes.div_ceil(1 << 30)).saturating_add(4) / 8
}

/// Reads the driver's table. Every container's /proc has it, so the chart mounts none under `--root`.
pub fn read_capabilities(host: &Host) -> Capabilities {
    let text = fs::read_to_string(host.path(CAPABILITIES)).or_else(|_| fs::read_to_string(CAPABILITIES));
    let entry = |line: &str| {
        line.split_once(' ').and_then(|(name, minor)| Some((name.into(), minor.trim().parse().ok()?)))
    };
    text.unwrap_or_default().lines().filter_map(entry).collect()
}

/// Asks for the ids of an instance's GPU instance and compute instance. nvml-wrapper 0.13 lacks the calls.
#[allow(unsafe_code)]
fn instance_ids(instance: &Gpu) -> Result<(u32, u32), NvmlError> {
    let library = instance.nvml().lib();
    let (mut gpu_instance, mut compute_instance) = (0, 0);
    // SAFETY: `instance` keeps the library loaded and its handle valid, and NVML writes one integer to each pointer.
    unsafe {
        let ask = nvml_sym(library.nvmlDeviceGetGpuInstanceId.as_ref())?;
        nvml_try(ask(instance.handle(), &raw mut gpu_instance))?;
        let ask = nvml_sym(library.nvmlDeviceGetComputeInstanceId.as_ref())?;
        nvml_try(ask(instance.handle(), &raw mut compute_instance))?;
    }
    Ok((gpu_instance, compute_instance))
}

/// Asks whether a GPU instance has one of the profiles whose names have a suffix.
#[allow(unsafe_code)]
fn profile_suffix(gpu: &Gpu, gpu_instance: u32) -> Result<&'static str, NvmlError> {
    let library = gpu.nvml().lib();
    let find = nvml_sym(library.nvmlDeviceGetGpuInstanceById.as_ref())?;
    let describe = nvml_sym(library.nvmlGpuInstanceGetInfo.as_ref())?;
    let describe_profile = nvml_sym(library.nvmlDeviceGetGpuInstanceProfileInfo.as_ref())?;
    // SAFETY: `gpu` keeps the library loaded and its handle valid. Each struct has only integers and pointers, and is
    // of the type that its call takes.
    unsafe {
        let (mut handle, mut instance) = std::mem::zeroed();
        nvml_try(find(gpu.handle(), gpu_instance, &raw mut handle))?;
        nvml_try(describe(handle, &raw mut instance))?;
        for (number, suffix) in
            SUFFIXES.iter().flat_map(|(numbers, suffix)| numbers.iter().map(move |number| (*number, suffix)))
        {
            let mut profile = std::mem::zeroed();
            match nvml_try(describe_profile(gpu.handle(), number, &raw mut profile)) {
                Ok(()) if profile.id == instance.profileId => return Ok(suffix),
                Ok(()) | Err(NvmlError::NotSupported | NvmlError::InvalidArg) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok("")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profile_has_the_size_that_nvidia_names_it_by() {
        // These are an A100 of 40 GB, an H100 of 80 GB, and an H200.
        for (card_mib, sizes) in [
            (40_960, [(4864, 5), (9984, 10), (20_096, 20), (40_192, 40)]),
            (81_559, [(9984, 10), (20_096, 20), (40_448, 40), (81_152, 80)]),
            (143_771, [(16_384, 18), (33_280, 35), (71_424, 71), (143_360, 141)]),
        ] {
            for (mib, gigabytes) in sizes {
                assert_eq!(nominal_gigabytes(mib, card_mib << 20), gigabytes);
            }
        }
    }
}
