//! Asks NVML for the error counters of a card's NVLinks. nvml-wrapper 0.13 cannot name a link in that call.

use itertools::Itertools;
use nvml_wrapper::{
    Device as Gpu,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::nvmlFieldValue_t;

use crate::{
    history::Port,
    source::tracker::{PORT_ERROR_PERIOD, PortErrors},
};

/// Lists the counters up to Hopper, each with its field's id and the threshold of DCGM's health watch. The fields
/// with the sums over all links stay 0 on Hopper.
const UP_TO_HOPPER: [(u32, &str, u64); 3] =
    [(161, "replays", 1), (162, "recoveries", 1), (163, "CRC errors", 100 * PORT_ERROR_PERIOD.as_secs())];
/// Lists the same from Blackwell on.
const FROM_BLACKWELL: [(u32, &str, u64); 3] =
    [(213, "recoveries", 1), (214, "failed recoveries", 1), (219, "effective errors", 1)];
const UNSIGNED_INT: u32 = 1;
const UNSIGNED_LONG: [u32; 2] = [2, 3];

/// Reads the counters of the ports that work. It leaves out those that the driver does not give.
pub fn read(gpu: &Gpu, ports: &[Port]) -> Vec<PortErrors> {
    let counters = match gpu.cuda_compute_capability() {
        Ok(version) if version.major >= 10 => FROM_BLACKWELL,
        Ok(_) => UP_TO_HOPPER,
        Err(_) => return Vec::new(),
    };
    let working = ports.iter().positions(Port::works).map(|port| port as u32);
    let wanted = working.cartesian_product(counters).collect_vec();
    let counts = ask(gpu, wanted.iter().map(|&(port, (field, ..))| (field, port))).unwrap_or_default();
    let answered = wanted.into_iter().zip(counts);
    answered
        .filter_map(|((port, (_, kind, threshold)), count)| {
            Some(PortErrors { kind, port, count: count?, threshold })
        })
        .collect()
}

/// Asks for each of these fields of a link.
#[allow(unsafe_code)]
fn ask(gpu: &Gpu, fields: impl Iterator<Item = (u32, u32)>) -> Result<Vec<Option<u64>>, NvmlError> {
    let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetFieldValues.as_ref())?;
    // SAFETY: `gpu` keeps the library loaded and its handle valid. The structs have only numbers, NVML fills in as many
    // as it is told of, and each one's type says which member of its union that has written.
    unsafe {
        let mut values = fields
            .map(|(field, link)| nvmlFieldValue_t { fieldId: field, scopeId: link, ..std::mem::zeroed() })
            .collect_vec();
        if !values.is_empty() {
            nvml_try(call(gpu.handle(), values.len() as i32, values.as_mut_ptr()))?;
        }
        let count = |value: &nvmlFieldValue_t| match value.valueType {
            _ if value.nvmlReturn != 0 => None,
            UNSIGNED_INT => Some(value.value.uiVal.into()),
            // All ones stands for a value that is not available.
            kind => {
                UNSIGNED_LONG.contains(&kind).then_some(value.value.ullVal).filter(|&count| count != u64::MAX)
            }
        };
        Ok(values.iter().map(count).collect())
    }
}
