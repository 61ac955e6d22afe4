//! Stands in for libnvidia-ml. With `--cfg old` it lacks the calls that older drivers lack.
//!
//! A card in the state `mig` takes `instances=GI:PROFILE,...`, as in `instances=1:3g.24gb,9:1g.6gb+me`. In `mig-denied`
//! the caller lacks the right to see them, and in `mig-flaky` the query fails. With `monitor=PATH`, the caller has
//! that right only if it can open that device node.
//!
//! Any card takes `compute=9.0`, and `fabric=BYTE,CLIQUE,STATE,STATUS`, where the cluster's UUID counts up from that
//! byte unless it is 0. It also takes the fabric's health `mask=NUMBER`, `pcie=LANES,MOST,GENERATION` of at most generation
//! 4, and `errors=FIELD:PORT:COUNT,...`. Any other counter of a port that is up is 0.
#![allow(unsafe_code, non_snake_case)]

#[macro_use]
mod cards;

use std::sync::Mutex;

use cards::{Card, put, put_text};

const INVALID_ARGUMENT: i32 = 2;
const NOT_SUPPORTED: i32 = 3;
const NO_PERMISSION: i32 = 4;
const NOT_FOUND: i32 = 6;
const DRIVER_NOT_LOADED: i32 = 9;
const TIMEOUT: i32 = 10;
const GPU_IS_LOST: i32 = 15;
const VERSION_MISMATCH: i32 = 18;
const UNKNOWN_ERROR: i32 = 999;
const XID_EVENT: u64 = 8;
/// An instance's handle is its card's, plus this for each place up to its own.
const PLACE: usize = 1000;

/// A handle is an index plus one. Each event set has the handles that are registered with it.
static SETS: Mutex<Vec<Vec<usize>>> = Mutex::new(Vec::new());

fn with(gpu: usize, answer: impl FnOnce(Card) -> i32) -> i32 {
    let Some(mut card) = cards::answering(gpu - 1) else { return GPU_IS_LOST };
    if card.setting("monitor").is_some_and(|path| std::fs::File::open(path).is_err()) {
        card.state = "mig-denied".into();
    }
    if card.state == "denied" { UNKNOWN_ERROR } else { answer(card) }
}

/// Answers the queries that a `flaky` card fails, though it is not lost.
fn unless_flaky(gpu: usize, answer: impl FnOnce(&str) -> i32) -> i32 {
    with(gpu, |card| if card.state == "flaky" { UNKNOWN_ERROR } else { answer(&card.state) })
}

fn with_port(gpu: usize, link: u32, answer: impl FnOnce(&str) -> i32) -> i32 {
    with(gpu, |card| match card.ports.get(link as usize) {
        _ if card.ports.is_empty() && link < 18 => NOT_SUPPORTED,
        Some(port) if port == "?" => UNKNOWN_ERROR,
        Some(port) => answer(port),
        None => INVALID_ARGUMENT,
    })
}

/// Says whether a card is gone. Unlike a lost card it has no name any more, and its events reach every set.
fn is_gone(gpu: usize) -> bool {
    cards::answering(gpu - 1).is_some_and(|card| card.state == "gone")
}

/// Answers for an instance, given its GPU instance's id and its profile. They take every other place, to leave gaps.
fn with_instance(handle: usize, answer: impl FnOnce(u32, &str) -> i32) -> i32 {
    let place = handle / PLACE - 1;
    with(handle % PLACE, |card| {
        let instance =
            card.setting("instances").and_then(|all| all.split(',').nth(place / 2)?.split_once(':'));
        match instance.filter(|_| place.is_multiple_of(2) && card.state != "mig-denied") {
            _ if card.state == "mig-flaky" => UNKNOWN_ERROR,
            Some((id, profile)) => answer(id.parse().unwrap(), profile),
            None => NOT_FOUND,
        }
    })
}

/// Returns the number before a unit in a profile, such as the 3 of `3g`.
fn amount(profile: &str, unit: &str) -> Option<u32> {
    profile.split(['.', '+']).find_map(|part| part.strip_suffix(unit)?.parse().ok())
}

fn with_memory(gpu: usize, answer: impl FnOnce() -> i32) -> i32 {
    with(gpu, |card| if card.state == "mig-denied" { NO_PERMISSION } else { answer() })
}

/// Writes the fields that both fabric calls have, from this offset on.
fn fabric(gpu: usize, out: *mut u8, at: usize) -> i32 {
    with(gpu, |card| {
        let Some(numbers) = card.setting("fabric") else {
            return if card.state == "flaky" { UNKNOWN_ERROR } else { NOT_SUPPORTED };
        };
        let numbers: Vec<u8> = numbers.split(',').map(|number| number.parse().unwrap()).collect();
        let uuid: [u8; 16] = std::array::from_fn(|place| numbers[0] + numbers[0].min(1) * place as u8);
        put(out, at, uuid)
            + put(out, at + 16, [numbers[3], numbers[1]].map(u32::from))
            + put(out, at + 24, numbers[2])
    })
}

/// Writes one of the numbers of the card's PCIe link.
fn pcie(gpu: usize, out: *mut u8, place: usize) -> i32 {
    with(gpu, |card| {
        let number = card.setting("pcie").and_then(|numbers| numbers.split(',').nth(place));
        number.map_or(NOT_SUPPORTED, |number| put(out, 0, number.parse::<u32>().unwrap()))
    })
}

fn pci(out: *mut u8, index: usize) -> i32 {
    put_text(out, 36, &format!("00000000:{:02X}:00.0", 0x1a + 0x10 * index))
}

export! {
    fn nvmlInit_v2() {
        let is_mismatch = std::fs::read_to_string(cards::path()).is_ok_and(|text| text == "mismatch");
        if is_mismatch { VERSION_MISMATCH } else { cards::all().map_or(DRIVER_NOT_LOADED, |_| 0) }
    }
    fn nvmlShutdown() { 0 }
    fn nvmlDeviceGetCount_v2(out: *mut u8) { cards::all().map_or(DRIVER_NOT_LOADED, |all| put(out, 0, all.len() as u32)) }
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: *mut u8) { put(out, 0, index as usize + 1) }
    fn nvmlDeviceGetUUID(gpu: usize, out: *mut u8, _: u32) {
        if gpu > PLACE {
            return with_instance(gpu, |id, profile| put_text(out, 0, &format!("MIG-{}-{id}-{}g", gpu % PLACE - 1, amount(profile, "g").unwrap())));
        }
        if is_gone(gpu) { GPU_IS_LOST } else { put_text(out, 0, &format!("GPU-{}", gpu - 1)) }
    }
    fn nvmlDeviceGetName(gpu: usize, out: *mut u8, _: u32) {
        if gpu > PLACE {
            return with_instance(gpu, |_, profile| put_text(out, 0, &format!("NVIDIA A40 MIG {profile}")));
        }
        with(gpu, |card| match &*card.state {
            "display" => put_text(out, 0, "NVIDIA DGX Display"),
            "old-display" => put_text(out, 0, "DGX Display"),
            "nameless" => UNKNOWN_ERROR,
            _ => put_text(out, 0, "NVIDIA A40"),
        })
    }
    fn nvmlSystemGetDriverVersion(out: *mut u8, _: u32) { put_text(out, 0, if cfg!(old) { "470.57" } else { "580.65.06" }) }
    fn nvmlDeviceGetCudaComputeCapability(gpu: usize, major: *mut u8, minor: *mut u8) {
        with(gpu, |card| {
            let numbers = card.setting("compute").unwrap_or("8.6").split('.').map(|number| number.parse::<i32>().unwrap());
            if card.state == "flaky" { UNKNOWN_ERROR } else { numbers.zip([major, minor]).map(|(number, out)| put(out, 0, number)).sum() }
        })
    }
    #[cfg(old)]
    fn nvmlDeviceGetGpuFabricInfo(gpu: usize, out: *mut u8) { fabric(gpu, out, 0) }
    #[cfg(not(old))]
    fn nvmlDeviceGetGpuFabricInfoV(gpu: usize, out: *mut u8) {
        // SAFETY: the struct starts with its version.
        if unsafe { out.cast::<u32>().read() } != 0x0200_0024 {
            return INVALID_ARGUMENT;
        }
        with(gpu, |card| put(out, 32, card.setting("mask").map_or(0_u32, |mask| mask.parse().unwrap())) + fabric(gpu, out, 4))
    }
    fn nvmlDeviceGetCurrPcieLinkWidth(gpu: usize, out: *mut u8) { pcie(gpu, out, 0) }
    fn nvmlDeviceGetMaxPcieLinkWidth(gpu: usize, out: *mut u8) { pcie(gpu, out, 1) }
    fn nvmlDeviceGetCurrPcieLinkGeneration(gpu: usize, out: *mut u8) { pcie(gpu, out, 2) }
    fn nvmlDeviceGetMaxPcieLinkGeneration(_: usize, out: *mut u8) { put(out, 0, 4_u32) }
    // Each value has 40 bytes: its field and its link, two times, its type, its own status, and the number.
    #[cfg(not(old))]
    fn nvmlDeviceGetFieldValues(gpu: usize, count: i32, values: *mut u8) {
        with(gpu, |card| {
            let fields = if card.setting("compute") == Some("10.0") { [213, 214, 219] } else { [161, 162, 163] };
            (0..count as usize).map(|at| {
                // SAFETY: the caller passes `count` values.
                let [field, link] = unsafe { values.add(40 * at).cast::<[u32; 2]>().read() };
                let mut errors = card.setting("errors").unwrap_or("").split(',');
                let count = errors.find_map(|entry| entry.strip_prefix(&format!("{field}:{link}:"))).unwrap_or("0").parse::<u64>();
                let status = if fields.contains(&field) && count.is_ok() { 0 } else { NOT_SUPPORTED };
                put(values, 40 * at + 24, [3, status]) + put(values, 40 * at + 32, count.unwrap_or(0xdead_beef))
            }).sum()
        })
    }
    fn nvmlDeviceGetPciInfo_v3(gpu: usize, out: *mut u8) { pci(out, gpu - 1) }
    #[cfg(old)]
    fn nvmlDeviceGetMemoryInfo(gpu: usize, out: *mut u8) { with_memory(gpu, || put(out, 0, [48_u64 << 30, 47 << 30, 1 << 30])) }
    #[cfg(not(old))]
    fn nvmlDeviceGetMemoryInfo_v2(gpu: usize, out: *mut u8) { with_memory(gpu, || put(out, 8, 48_u64 << 30)) }
    // Unlike the index, as on real machines.
    fn nvmlDeviceGetMinorNumber(gpu: usize, out: *mut u8) { unless_flaky(gpu, |_| put(out, 0, 8 - gpu as u32)) }
    fn nvmlDeviceGetMigMode(gpu: usize, now: *mut u8, _: *mut u8) { unless_flaky(gpu, |state| put(now, 0, u32::from(state.starts_with("mig")))) }
    fn nvmlDeviceGetMaxMigDeviceCount(gpu: usize, out: *mut u8) { with(gpu, |_| put(out, 0, 14_u32)) }
    fn nvmlDeviceGetMigDeviceHandleByIndex(gpu: usize, place: u32, out: *mut u8) {
        let handle = gpu + PLACE * (place as usize + 1);
        with_instance(handle, |_, _| put(out, 0, handle))
    }
    fn nvmlDeviceGetGpuInstanceId(handle: usize, out: *mut u8) { with_instance(handle, |id, _| put(out, 0, id)) }
    fn nvmlDeviceGetComputeInstanceId(handle: usize, out: *mut u8) { with_instance(handle, |_, _| put(out, 0, 0_u32)) }
    // An instance has a little less memory than its profile's name says.
    fn nvmlDeviceGetAttributes_v2(handle: usize, out: *mut u8) {
        with_instance(handle, |_, profile| {
            let (slices, mib) = (amount(profile, "g").unwrap(), amount(profile, "gb").unwrap() * 1024 - 256);
            put(out, 24, [slices, amount(profile, "c").unwrap_or(slices)]) + put(out, 32, u64::from(mib))
        })
    }
    // A GPU instance's handle is the id of its profile, which is 20 for the profile with the number 7.
    #[cfg(not(old))]
    fn nvmlDeviceGetGpuInstanceById(gpu: usize, id: u32, out: *mut u8) {
        with(gpu, |card| {
            let mut all = card.setting("instances").unwrap_or("").split(',');
            let has_media = all.any(|instance| instance.starts_with(&format!("{id}:")) && instance.ends_with("+me"));
            put(out, 0, if has_media { 20_usize } else { 19 })
        })
    }
    #[cfg(not(old))]
    fn nvmlGpuInstanceGetInfo(profile: usize, out: *mut u8) { put(out, 12, profile as u32) }
    #[cfg(not(old))]
    fn nvmlDeviceGetGpuInstanceProfileInfo(_: usize, number: u32, out: *mut u8) {
        if number == 7 { put(out, 0, 20_u32) } else { NOT_SUPPORTED }
    }
    // As on a GB200, this is the node of the card's own memory, which has no CPUs.
    #[cfg(not(old))]
    fn nvmlDeviceGetNumaNodeId(gpu: usize, out: *mut u8) { unless_flaky(gpu, |_| put(out, 0, 8 * gpu as u32 - 6)) }

    #[cfg(not(old))]
    fn nvmlDeviceGetRemappedRows(gpu: usize, correctable: *mut u8, uncorrectable: *mut u8, pending: *mut u8, failed: *mut u8) {
        unless_flaky(gpu, |state| {
            let values = match state {
                "remap-pending" => [1, 1, 1, 0],
                "remap-precaution" => [1, 0, 1, 0],
                "remap-failed" => [0, 9, 0, 1],
                "remapped" => [0, 1, 0, 0],
                _ => [0_u32; 4],
            };
            [correctable, uncorrectable, pending, failed].into_iter().zip(values).map(|(out, value)| put(out, 0, value)).sum()
        })
    }
    fn nvmlDeviceGetRetiredPagesPendingStatus(gpu: usize, out: *mut u8) {
        unless_flaky(gpu, |state| put(out, 0, u32::from(state == "retirement-pending")))
    }
    // The kinds are 1 for uncorrected errors, and 0 for those since the driver was loaded.
    fn nvmlDeviceGetTotalEccErrors(gpu: usize, error: u32, counter: u32, out: *mut u8) {
        unless_flaky(gpu, |state| put(out, 0, u64::from(state == "ecc" || (error, counter) != (1, 0))))
    }

    fn nvmlDeviceGetNvLinkState(gpu: usize, link: u32, out: *mut u8) { with_port(gpu, link, |port| put(out, 0, u32::from(port != "-"))) }
    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(gpu: usize, link: u32, out: *mut u8) {
        with_port(gpu, link, |port| port.parse().map_or_else(|_| put_text(out, 36, "FFFFFFFF:FF:FF.0"), |peer| pci(out, peer)))
    }
    #[cfg(not(old))]
    fn nvmlDeviceGetNvLinkRemoteDeviceType(gpu: usize, link: u32, out: *mut u8) {
        unless_flaky(gpu, |state| {
            with_port(gpu, link, |port| put(out, 0, match port { _ if state == "untyped" => 0xFF_u32, "s" => 2, "x" => 1, _ => 0 }))
        })
    }

    fn nvmlEventSetCreate(out: *mut u8) {
        let mut sets = SETS.lock().unwrap();
        sets.push(Vec::new());
        put(out, 0, sets.len())
    }
    fn nvmlEventSetFree(set: usize) {
        SETS.lock().unwrap()[set - 1].clear();
        0
    }
    fn nvmlDeviceRegisterEvents(gpu: usize, _: u64, set: usize) {
        with(gpu, |card| {
            SETS.lock().unwrap()[set - 1].push(gpu);
            if card.state == "no-events" { NOT_SUPPORTED } else { 0 }
        })
    }
    // An event is a file beside the cards', which is removed once it has been delivered. It has the XID, and
    // perhaps the id of a GPU instance.
    fn nvmlEventSetWait_v2(set: usize, out: *mut u8, _: u32) {
        let registered = SETS.lock().unwrap()[set - 1].clone();
        let all = cards::all().unwrap_or_default();
        for gpu in (1..=8).filter(|gpu| registered.contains(gpu) || all.get(gpu - 1).is_some_and(|card| card.state == "gone")) {
            let path = format!("{}.xid{}", cards::path(), gpu - 1);
            if let Ok(xid) = std::fs::read_to_string(&path) {
                std::fs::remove_file(path).unwrap();
                let (xid, ids) = xid.split_once(' ').map_or((&*xid, [u32::MAX; 2]), |(xid, id)| (xid, [id.parse().unwrap(), 0]));
                return put(out, 0, gpu) + put(out, 8, XID_EVENT) + put(out, 16, xid.parse::<u64>().unwrap()) + put(out, 24, ids);
            }
        }
        TIMEOUT
    }
}
