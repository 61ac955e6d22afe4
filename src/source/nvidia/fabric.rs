//! Asks NVML which multi-node NVLink domain a card is in. nvml-wrapper 0.13 lacks both calls.

use itertools::Itertools;
use nvml_wrapper::{
    Device as Gpu,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::nvmlGpuFabricInfoV_t;

use super::nvml::is_unsupported;

const NOT_STARTED: u8 = 1;
const IN_PROGRESS: u8 = 2;
const COMPLETED: u8 = 3;
/// This asks for version 2 of the struct, which has 36 bytes.
const VERSION_2: u32 = 0x0200_0024;

/// Returns the card's clique as `<cluster UUID>.<clique id>`, or that it has none. It gives no answer if the query
/// fails, or until the card has registered.
pub fn clique(gpu: &Gpu) -> Option<Option<String>> {
    ask(gpu).unwrap_or_else(|error| {
        (is_unsupported(&error) && !matches!(error, NvmlError::NoPermission)).then_some(None)
    })
}

/// Tells the same from how the card's registration with the fabric stands.
fn of_registration(state: u8, status: u32, cluster: [u8; 16], clique: u32) -> Option<Option<String>> {
    match state {
        NOT_STARTED | IN_PROGRESS => None,
        // A node with switches of its own registers too, with a UUID of zeros.
        COMPLETED if status == 0 && cluster != [0; 16] => {
            let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).join("");
            let uuid = [0..4, 4..6, 6..8, 8..10, 10..16].map(|range| hex(&cluster[range])).join("-");
            Some(Some(format!("{uuid}.{clique}")))
        }
        _ => Some(None),
    }
}

/// Uses the older call where there is one, as NVIDIA's labeller does. It is deprecated, and drivers before 550 have no other.
#[allow(unsafe_code)]
fn ask(gpu: &Gpu) -> Result<Option<Option<String>>, NvmlError> {
    let library = gpu.nvml().lib();
    // SAFETY: `gpu` keeps the library loaded and its handle valid. Each struct has only integers, and is at least as
    // large as the version that is asked for.
    unsafe {
        if let Ok(call) = library.nvmlDeviceGetGpuFabricInfo.as_ref() {
            let mut info = std::mem::zeroed();
            nvml_try(call(gpu.handle(), &raw mut info))?;
            return Ok(of_registration(info.state, info.status, info.clusterUuid, info.cliqueId));
        }
        let call = nvml_sym(library.nvmlDeviceGetGpuFabricInfoV.as_ref())?;
        let mut info = nvmlGpuFabricInfoV_t { version: VERSION_2, ..std::mem::zeroed() };
        nvml_try(call(gpu.handle(), &raw mut info))?;
        Ok(of_registration(info.state, info.status, info.clusterUuid, info.cliqueId))
    }
}
