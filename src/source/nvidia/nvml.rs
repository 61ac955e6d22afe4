//! Loads NVML, and makes the calls for events and those that several modules share.

use std::{ffi::OsStr, path::Path};

use anyhow::Result;
use nvml_wrapper::{
    Device as Gpu, EventSet, Nvml,
    bitmasks::event::EventTypes,
    error::{NvmlError, nvml_sym, nvml_try},
    struct_wrappers::device::PciInfo,
};
use nvml_wrapper_sys::bindings::nvmlEventData_t;

use crate::model::Address;

const LIBRARY: &str = "libnvidia-ml.so.1";

/// Says that NVML itself cannot be loaded.
#[derive(Debug, thiserror::Error)]
#[error("cannot load NVML: {0}; in a pod, use NVIDIA's container runtime, which provides it")]
pub struct MissingLibrary(libloading::Error);

/// Loads and starts NVML, from `library` or else from where it is installed.
pub fn open(library: Option<&Path>) -> Result<Nvml> {
    let library = library.map_or(OsStr::new(LIBRARY), Path::as_os_str);
    Nvml::builder().lib_path(library).init().map_err(|error| match error {
        NvmlError::LibloadingError(error) => MissingLibrary(error).into(),
        error => anyhow::Error::from(error).context("NVIDIA's driver is not ready"),
    })
}

/// Subscribes to the card's XID events.
pub fn subscribe<'nvml>(nvml: &'nvml Nvml, gpu: &Gpu<'nvml>) -> Result<EventSet<'nvml>, NvmlError> {
    gpu.register_events(EventTypes::CRITICAL_XID_ERROR, nvml.create_event_set()?)
        .map_err(|failed| failed.error)
}

/// Takes the next event that has arrived, with its card. nvml-wrapper 0.13 drops the ids of its instance.
#[allow(unsafe_code)]
pub fn next_event<'nvml>(nvml: &'nvml Nvml, set: &EventSet<'nvml>) -> Option<(Gpu<'nvml>, nvmlEventData_t)> {
    let call = nvml.lib().nvmlEventSetWait_v2.as_ref().ok()?;
    // SAFETY: `set` keeps its handle valid. The struct has only integers and a card's handle, which NVML fills in.
    unsafe {
        let mut event = std::mem::zeroed();
        nvml_try(call(set.handle(), &raw mut event, 0)).ok()?;
        Some((Gpu::new(event.device, nvml), event))
    }
}

/// Says whether an error means that this driver or card never answers the query, and not that it failed just now.
pub fn is_unsupported(error: &NvmlError) -> bool {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, InvalidArg, NoPermission, NotSupported};
    matches!(error, FailedToLoadSymbol(_) | FunctionNotFound | InvalidArg | NoPermission | NotSupported)
}

pub fn address(info: Result<PciInfo, NvmlError>) -> Option<Address> {
    info.ok()?.bus_id.parse().ok()
}

/// Asks for the card's memory in bytes. Drivers before 510 have only a call that nvml-wrapper 0.13 lacks.
#[allow(unsafe_code)]
pub fn total_memory(gpu: &Gpu) -> Result<u64, NvmlError> {
    match gpu.memory_info() {
        Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
            let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
            // SAFETY: `gpu` keeps the library loaded and its handle valid. The struct is three integers.
            unsafe {
                let mut memory = std::mem::zeroed();
                nvml_try(call(gpu.handle(), &raw mut memory))?;
                Ok(memory.total)
            }
        }
        memory => Ok(memory?.total),
    }
}
