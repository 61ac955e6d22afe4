//! Asks NVML how a card stands with the fabric manager. nvml-wrapper 0.13 lacks both calls.

use itertools::Itertools;
use nvml_wrapper::{
    Device as Gpu,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::nvmlGpuFabricInfoV_t;

use super::nvml::is_unsupported;
use crate::history::Registration;

const NOT_STARTED: u8 = 1;
const IN_PROGRESS: u8 = 2;
const COMPLETED: u8 = 3;
/// This asks for version 2 of the struct, which has 36 bytes.
const VERSION_2: u32 = 0x0200_0024;
/// A node with switches of its own registers too, with this UUID of a cluster.
const NO_CLUSTER: &str = "00000000-0000-0000-0000-000000000000";

/// Returns the card's registration, or that it needs none. It gives no answer if the query fails.
pub fn registration(gpu: &Gpu) -> Option<Option<Registration>> {
    match ask(gpu) {
        Err(error) if !is_unsupported(&error) || matches!(error, NvmlError::NoPermission) => None,
        answer => Some(answer.ok().flatten()),
    }
}

/// Returns the card's multi-node NVLink domain, or that it has none. It gives no answer until the card has registered.
pub fn domain(registration: &Option<Registration>) -> Option<Option<String>> {
    match registration {
        Some(Registration::NotStarted | Registration::InProgress) => None,
        Some(Registration::Complete { clique }) if !clique.starts_with(NO_CLUSTER) => {
            Some(Some(clique.clone()))
        }
        _ => Some(None),
    }
}

/// Reads the driver's fields. A clique is named `<cluster UUID>.<clique id>`.
fn of_fields(state: u8, status: u32, cluster: [u8; 16], clique: u32) -> Option<Registration> {
    match state {
        NOT_STARTED => Some(Registration::NotStarted),
        IN_PROGRESS => Some(Registration::InProgress),
        COMPLETED if status != 0 => Some(Registration::Failed { status }),
        COMPLETED => {
            let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).join("");
            let uuid = [0..4, 4..6, 6..8, 8..10, 10..16].map(|range| hex(&cluster[range])).join("-");
            Some(Registration::Complete { clique: format!("{uuid}.{clique}") })
        }
        _ => None,
    }
}

/// Uses the older call where there is one, as NVIDIA's labeller does. It is deprecated, and drivers before 550 have no other.
#[allow(unsafe_code)]
fn ask(gpu: &Gpu) -> Result<Option<Registration>, NvmlError> {
    let library = gpu.nvml().lib();
    // SAFETY: `gpu` keeps the library loaded and its handle valid. Each struct has only integers, and is at least as
    // large as the version that is asked for.
    unsafe {
        if let Ok(call) = library.nvmlDeviceGetGpuFabricInfo.as_ref() {
            let mut info = std::mem::zeroed();
            nvml_try(call(gpu.handle(), &raw mut info))?;
            return Ok(of_fields(info.state, info.status, info.clusterUuid, info.cliqueId));
        }
        let call = nvml_sym(library.nvmlDeviceGetGpuFabricInfoV.as_ref())?;
        let mut info = nvmlGpuFabricInfoV_t { version: VERSION_2, ..std::mem::zeroed() };
        nvml_try(call(gpu.handle(), &raw mut info))?;
        Ok(of_fields(info.state, info.status, info.clusterUuid, info.cliqueId))
    }
}
