//! Asks NVML how a card stands with the fabric manager. nvml-wrapper 0.13 lacks both calls.

use itertools::Itertools;
use nvml_wrapper::{
    Device as Gpu,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::nvmlGpuFabricInfoV_t;

use super::nvml::is_unsupported;
use crate::{
    history::{Finding, PORTS, Registration},
    source::tracker::Checks,
};

const NOT_STARTED: u8 = 1;
const IN_PROGRESS: u8 = 2;
const COMPLETED: u8 = 3;
/// This asks for version 2 of the struct, which has 36 bytes.
const VERSION_2: u32 = 0x0200_0024;
/// A node with switches of its own registers too, with this UUID of a cluster.
const NO_CLUSTER: &str = "00000000-0000-0000-0000-000000000000";
/// Lists the faults that the health mask has two bits for, each with its check and the place of those bits.
const FAULTS: [(&str, u32, &str); 2] = [
    ("bandwidth", 0, "the fabric reports its bandwidth as degraded"),
    ("route", 4, "the fabric reports its route as unhealthy"),
];
const TRUE: u32 = 1;
const FALSE: u32 = 2;

/// Returns the card's registration or that it needs none, unless the query fails, and what its health mask answers.
pub fn status(gpu: &Gpu) -> (Option<Option<Registration>>, Checks) {
    match ask(gpu) {
        Ok((registration @ Some(Registration::Complete { .. }), mask)) => (Some(registration), checks(mask)),
        Ok((registration, _)) => (Some(registration), Checks::new()),
        Err(error) if !is_unsupported(&error) || matches!(error, NvmlError::NoPermission) => {
            (None, Checks::new())
        }
        Err(_) => (Some(None), Checks::new()),
    }
}

fn checks(mask: u32) -> Checks {
    let check = |(name, shift, cause): (&str, u32, &str)| {
        let bits = Some(mask >> shift & 3).filter(|bits| [TRUE, FALSE].contains(bits))?;
        Some((format!("{PORTS}/fabric {name}"), (bits == TRUE).then(|| Finding::Degraded(cause.into()))))
    };
    FAULTS.into_iter().filter_map(check).collect()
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

/// Returns the registration and the health mask. Drivers before 550 have only a call without the mask.
#[allow(unsafe_code)]
fn ask(gpu: &Gpu) -> Result<(Option<Registration>, u32), NvmlError> {
    let library = gpu.nvml().lib();
    // SAFETY: `gpu` keeps the library loaded and its handle valid. Each struct has only integers, and is at least as
    // large as the version that is asked for.
    unsafe {
        let mut info = nvmlGpuFabricInfoV_t { version: VERSION_2, ..std::mem::zeroed() };
        let newer = nvml_sym(library.nvmlDeviceGetGpuFabricInfoV.as_ref())
            .and_then(|call| nvml_try(call(gpu.handle(), &raw mut info)))
            .map(|()| (of_fields(info.state, info.status, info.clusterUuid, info.cliqueId), info.healthMask));
        let (Err(_), Ok(call)) = (&newer, library.nvmlDeviceGetGpuFabricInfo.as_ref()) else { return newer };
        let mut info = std::mem::zeroed();
        nvml_try(call(gpu.handle(), &raw mut info))?;
        Ok((of_fields(info.state, info.status, info.clusterUuid, info.cliqueId), 0))
    }
}
