//! Asks NVML about one card.

use nvml_wrapper::{
    Device as Gpu,
    error::{NvmlError, nvml_sym, nvml_try},
};

use super::{
    checks, fabric, labels,
    nvml::{address, is_unsupported, total_memory},
};
use crate::{
    history::{Port, Registration},
    host::pcie::{FULL_WIDTH, Width},
    model::Address,
    source::{
        pci::DriverWidth,
        prelude::*,
        tracker::{RawDevice, check_id},
    },
};

const MAX_LINKS: u32 = 64;
const REMOTE_GPU: u32 = 0;
const REMOTE_SWITCH: u32 = 2;
const REMOTE_UNKNOWN: u32 = 0xFF;

/// Describes the card. `local` lists the addresses of all of the node's cards.
pub fn describe(gpu: &Gpu, local: &[Address]) -> Result<RawDevice> {
    let id = check_id(gpu.uuid()?)?;
    // The UUID is cached by the driver. This call reaches the card.
    let memory_mib = match total_memory(gpu) {
        Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired | NvmlError::Unknown)) => {
            return Err(error.into());
        }
        memory => memory.ok().map(|bytes| bytes >> 20),
    };
    let info = DeviceInfo {
        model: gpu.name().ok(),
        pci: address(gpu.pci_info()),
        memory_mib,
        ..DeviceInfo::new(id)
    };
    let (ports, (fabric, of_fabric)) = (ports(gpu, local), fabric::status(gpu));
    let checks = [checks::run(gpu, info.model.as_deref()), of_fabric].concat();
    let facts = facts(gpu, fabric.as_ref());
    let may_be_registering = facts.iter().all(|(name, _)| *name != labels::CLIQUE);
    Ok(RawDevice {
        node_number: gpu.minor_number().ok(),
        may_have_links: may_be_registering && ports.contains(&Port::Nowhere),
        ports: Some(ports),
        pcie: pcie_width(gpu),
        fabric,
        checks,
        facts,
        ..RawDevice::new(info)
    })
}

fn pcie_width(gpu: &Gpu) -> Option<DriverWidth> {
    let lanes = gpu.current_pcie_link_width().ok().filter(|&lanes| lanes > 0)?;
    if lanes >= FULL_WIDTH {
        return Some(DriverWidth { width: Width { lanes, allowed: lanes }, is_at_full_speed: true });
    }
    let speeds = gpu.current_pcie_link_gen().ok().zip(gpu.max_pcie_link_gen().ok());
    let width = Width { lanes, allowed: gpu.max_pcie_link_width().ok()? };
    Some(DriverWidth { width, is_at_full_speed: speeds.is_some_and(|(now, most)| now >= most) })
}

/// Asks for what only the labels need.
fn facts(gpu: &Gpu, registration: Option<&Option<Registration>>) -> Vec<(&'static str, Option<String>)> {
    let compute = gpu.cuda_compute_capability().ok().filter(|version| version.major > 0);
    let answers = [
        (labels::CLIQUE, registration.and_then(fabric::domain)),
        (labels::COMPUTE, compute.map(|version| Some(format!("{}.{}", version.major, version.minor)))),
        (labels::DRIVER_VERSION, gpu.nvml().sys_driver_version().ok().map(Some)),
    ];
    answers.into_iter().filter_map(|(name, answer)| Some((name, answer?))).collect()
}

fn ports(gpu: &Gpu, local: &[Address]) -> Vec<Port> {
    let states = (0..MAX_LINKS).map(|link| (link, gpu.link_wrapper_for(link).is_active()));
    let existing = states.take_while(|(_, state)| !matches!(state, Err(NvmlError::InvalidArg)));
    let port = |(link, state)| match state {
        Ok(true) => {
            let remote = || gpu.link_wrapper_for(link).remote_pci_info();
            match remote_type(gpu, link)
                .or_else(|error| if is_unsupported(&error) { Ok(REMOTE_UNKNOWN) } else { Err(error) })
            {
                Ok(REMOTE_GPU) => address(remote()).map_or(Port::Unknown, Port::Address),
                Ok(REMOTE_SWITCH) => Port::Switch,
                // Some drivers cannot say. A switch's address is often hidden, so go by what it is not.
                Ok(REMOTE_UNKNOWN) => match remote() {
                    Err(error) if !is_unsupported(&error) => Port::Unknown,
                    remote => address(remote)
                        .filter(|remote| local.contains(remote))
                        .map_or(Port::Switch, Port::Address),
                },
                Err(_) => Port::Unknown,
                Ok(_) => Port::Nowhere,
            }
        }
        Ok(false) => Port::Nowhere,
        Err(NvmlError::NotSupported | NvmlError::FunctionNotFound | NvmlError::FailedToLoadSymbol(_)) => {
            Port::Absent
        }
        Err(_) => Port::Unknown,
    };
    existing.map(port).collect()
}

/// Asks what kind of device a link leads to. nvml-wrapper 0.13 has NVML write that into a temporary,
/// and so always answers "unknown".
#[allow(unsafe_code)]
fn remote_type(gpu: &Gpu, link: u32) -> Result<u32, NvmlError> {
    let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref())?;
    let mut kind = 0;
    // SAFETY: `gpu` keeps the library loaded and its handle valid, and NVML writes one integer to `kind`.
    nvml_try(unsafe { call(gpu.handle(), link, &raw mut kind) })?;
    Ok(kind)
}
