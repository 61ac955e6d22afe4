//! Stands in for libcndev, with the V2 calls. With `--cfg old` it is the oldest release, which takes only
//! version 5 and has no handles. With `--cfg sparse` it lacks a call that links need.
#![allow(unsafe_code, non_snake_case)]

#[macro_use]
mod cards;

use cards::{Card, put, put_text};

const NO_DRIVER: i32 = 1;
const UNSUPPORTED_VERSION: i32 = 3;
const INVALID_DEVICE: i32 = 6;
const VERSION: i32 = if cfg!(old) { 5 } else { 6 };
/// A handle that is not the index shows a caller that mixes them up.
const FIRST_HANDLE: i32 = if cfg!(old) { 0 } else { 100 };

fn with(handle: i32, answer: impl FnOnce(usize, Card) -> i32) -> i32 {
    let index = usize::try_from(handle - FIRST_HANDLE).ok();
    index.and_then(|index| Some(answer(index, cards::answering(index)?))).unwrap_or(INVALID_DEVICE)
}

fn versioned(out: *mut u8, answer: impl FnOnce() -> i32) -> i32 {
    // SAFETY: the ABI has every struct but the V2 ones start with this field.
    if unsafe { out.cast::<i32>().read() } == VERSION { answer() } else { UNSUPPORTED_VERSION }
}

fn pci(out: *mut u8, at: usize, index: usize) -> i32 {
    put(out, at, [0, 0x1a + 0x10 * index as u32, 0, 0])
}

export! {
    fn cndevInit(_: i32) { cards::all().map_or(NO_DRIVER, |_| 0) }
    fn cndevGetDeviceCount(out: *mut u8) { versioned(out, || cards::all().map_or(NO_DRIVER, |all| put(out, 4, all.len() as u32))) }
    fn cndevGetUUID(out: *mut u8, card: i32) { versioned(out, || with(card, |index, _| put_text(out, 4, &format!("u{index}")))) }
    fn cndevGetNUMANodeIdByDevId(out: *mut u8, card: i32) { versioned(out, || with(card, |index, _| put(out, 4, index as i32 / 4))) }
    fn cndevGetMLULinkPortNumber(card: i32) { with(card, |_, card| card.ports.len() as i32) }
    fn cndevGetCardHealthState(out: *mut u8, card: i32) {
        versioned(out, || with(card, |_, card| {
            let driver = if card.state == "booting" { 2 } else { 4 };
            put(out, 4, i32::from(card.state != "sick")) + if cfg!(old) { 0 } else { put(out, 8, [1, driver]) }
        }))
    }
    #[cfg(not(sparse))]
    fn cndevGetMLULinkRemoteInfo(out: *mut u8, card: i32, port: i32) {
        versioned(out, || with(card, |_, card| put_text(out, 48, &format!("u{}", card.ports[port as usize]))))
    }

    #[cfg(old)]
    fn cndevGetPCIeInfo(out: *mut u8, card: i32) { versioned(out, || with(card, |index, _| pci(out, 16, index))) }
    #[cfg(old)]
    fn cndevGetMemoryUsage(out: *mut u8, card: i32) { versioned(out, || with(card, |_, _| put(out, 8, 16_384_i64))) }
    #[cfg(old)]
    fn cndevGetMLULinkStatus(out: *mut u8, card: i32, port: i32) {
        versioned(out, || with(card, |_, card| put(out, 4, i32::from(card.ports[port as usize] != "-"))))
    }

    #[cfg(not(old))]
    fn cndevGetDeviceHandleByIndex(index: i32, out: *mut u8) { put(out, 0, FIRST_HANDLE + index) }
    #[cfg(not(old))]
    fn cndevGetPCIeInfoV2(out: *mut u8, card: i32) { with(card, |index, _| pci(out, 12, index)) }
    #[cfg(not(old))]
    fn cndevGetMemoryUsageV2(out: *mut u8, card: i32) { with(card, |_, _| put(out, 0, 16_384_i64)) }
    #[cfg(not(old))]
    fn cndevGetMLULinkStatusV2(out: *mut u8, card: i32, port: i32) {
        with(card, |_, card| put(out, 0, if card.ports[port as usize] == "-" { 0 } else { 3 }))
    }
    #[cfg(not(old))]
    fn cndevGetComputeMode(out: *mut u8, card: i32) {
        versioned(out, || with(card, |_, card| put(out, 4, if card.state == "prohibited" { 2 } else { 0 })))
    }
}

#[cfg_attr(old, unsafe(export_name = "getCardNameStringByDevId"))]
#[cfg_attr(not(old), unsafe(export_name = "cndevGetCardNameStringByDevId"))]
extern "C" fn name(_: i32) -> *const std::ffi::c_char {
    c"MLU290".as_ptr()
}
