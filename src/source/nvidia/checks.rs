//! Asks NVML what speaks against using a card. A query that fails gives no answer, and so ends no fault.

use nvml_wrapper::{
    Device as Gpu,
    enum_wrappers::device::{EccCounter, MemoryError, RetirementCause},
    error::{NvmlError, nvml_sym, nvml_try},
};

use crate::{history::Finding, source::tracker::Checks};

/// Names the check of whether a card is in MIG mode.
pub const MIG: &str = "mig";
/// A DGX Station has one of these for its monitors. It is not meant for computing.
pub const DISPLAY_CARDS: [&str; 2] = ["NVIDIA DGX Display", "DGX Display"];

type Answer = Result<Option<Finding>, NvmlError>;

pub fn run(gpu: &Gpu, model: Option<&str>) -> Checks {
    let display = model
        .map(|model| DISPLAY_CARDS.contains(&model).then(|| Finding::Skipped("it is a display card".into())));
    let answers = [
        ("display", display),
        (MIG, mig_mode(gpu).ok()),
        ("rows", row_remapping(gpu).ok()),
        ("pages", page_retirement(gpu).ok()),
        ("ecc", uncorrected_errors(gpu).ok()),
    ];
    answers.into_iter().filter_map(|(check, answer)| Some((check.into(), answer?))).collect()
}

fn mig_mode(gpu: &Gpu) -> Answer {
    let is_on = match gpu.mig_mode() {
        Err(NvmlError::NotSupported | NvmlError::FunctionNotFound | NvmlError::FailedToLoadSymbol(_)) => {
            false
        }
        mode => mode?.current != 0,
    };
    Ok(is_on.then(|| Finding::Partitioned("it is in MIG mode".into())))
}

/// Asks how cards since Ampere repair their memory. nvml-wrapper 0.13 lacks the call.
#[allow(unsafe_code)]
fn row_remapping(gpu: &Gpu) -> Answer {
    let call = nvml_sym(gpu.nvml().lib().nvmlDeviceGetRemappedRows.as_ref())?;
    let [mut correctable, mut uncorrectable, mut pending, mut failed] = [0; 4];
    // SAFETY: `gpu` keeps the library loaded and its handle valid, and NVML writes one integer to each pointer.
    nvml_try(unsafe {
        call(gpu.handle(), &raw mut correctable, &raw mut uncorrectable, &raw mut pending, &raw mut failed)
    })?;
    let is_only_a_precaution = correctable > 0 && uncorrectable == 0;
    Ok(if failed != 0 {
        Some(Finding::Unhealthy("a row remapping has failed, so its memory cannot be repaired".into()))
    } else {
        (pending != 0 && !is_only_a_precaution)
            .then(|| Finding::Unhealthy("a row remapping is pending; reset the card".into()))
    })
}

/// Asks how older cards repair their memory.
fn page_retirement(gpu: &Gpu) -> Answer {
    let count = |cause| gpu.retired_pages(cause).ok().map(|pages| pages.len());
    let is_only_a_precaution = || {
        count(RetirementCause::MultipleSingleBitEccErrors) > Some(0)
            && count(RetirementCause::DoubleBitEccError) == Some(0)
    };
    let is_pending = gpu.are_pages_pending_retired()? && !is_only_a_precaution();
    Ok(is_pending.then(|| Finding::Unhealthy("a page retirement is pending; reset the card".into())))
}

/// Asks for the errors since the driver was loaded. The count over a card's life would outlast their repair.
fn uncorrected_errors(gpu: &Gpu) -> Answer {
    let count = gpu.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile)?;
    Ok((count > 0).then(|| Finding::Degraded("it has had uncorrected memory errors".into())))
}
