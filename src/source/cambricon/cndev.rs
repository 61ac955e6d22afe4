//! Makes the calls into libcndev. Each symbol is looked up by itself, so a missing one costs only its answer.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char},
    mem::ManuallyDrop,
    path::Path,
};

use libloading::Library;

/// These are tried newest first. A library that does not know one says so, and gets the next.
const STRUCT_VERSIONS: [i32; 2] = [6, 5];
const UNSUPPORTED_VERSION: i32 = 3;

/// Says why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum CndevError {
    #[error("the library has no {0}")]
    Missing(&'static str),
    #[error("{0} failed with code {1}{hint}", hint = hint(*.1))]
    Code(&'static str, i32),
}

fn hint(code: i32) -> &'static str {
    match code {
        1 => " (no driver)",
        2 => " (the driver is too old)",
        12 => " (no devices)",
        13 => " (no permission)",
        _ => "",
    }
}

/// Identifies a card to the library.
#[derive(Clone, Copy)]
pub struct Handle(i32);

/// Names a call that fills in a struct about one card.
#[derive(Clone, Copy)]
pub struct Call(&'static str);

impl Call {
    pub const UUID: Self = Self("cndevGetUUID");
    pub const PCIE: Self = Self("cndevGetPCIeInfo");
    pub const PCIE_V2: Self = Self("cndevGetPCIeInfoV2");
    pub const NUMA: Self = Self("cndevGetNUMANodeIdByDevId");
    pub const MEMORY: Self = Self("cndevGetMemoryUsage");
    pub const MEMORY_V2: Self = Self("cndevGetMemoryUsageV2");
    pub const HEALTH: Self = Self("cndevGetCardHealthState");
    pub const COMPUTE_MODE: Self = Self("cndevGetComputeMode");
}

/// Names a call that fills in a struct about one of a card's ports.
#[derive(Clone, Copy)]
pub struct PortCall(&'static str);

impl PortCall {
    pub const STATUS: Self = Self("cndevGetMLULinkStatus");
    pub const STATUS_V2: Self = Self("cndevGetMLULinkStatusV2");
    pub const REMOTE: Self = Self("cndevGetMLULinkRemoteInfo");
}

/// Receives a call's struct. It is five times the largest that these calls are known to write.
#[repr(C, align(8))]
pub struct Reply([u8; 2048]);

impl Reply {
    pub fn u32(&self, at: usize) -> u32 {
        u32::from_ne_bytes(std::array::from_fn(|byte| self.0[at + byte]))
    }

    pub fn u64(&self, at: usize) -> u64 {
        u64::from_ne_bytes(std::array::from_fn(|byte| self.0[at + byte]))
    }

    pub fn text(&self, at: usize, length: usize) -> String {
        let field = self.0[at..at + length].split(|&byte| byte == 0).next();
        String::from_utf8_lossy(field.unwrap_or_default()).into_owned()
    }
}

/// The loaded library. It is never released or unloaded, since that acts on the whole process and its
/// own threads may be running.
pub struct Cndev(ManuallyDrop<Library>);

impl Cndev {
    pub fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: this runs the initialisers of the library that the operator installed for this purpose.
        unsafe { Library::new(path) }.map(ManuallyDrop::new).map(Self)
    }

    pub fn init(&self) -> Result<(), CndevError> {
        // SAFETY: this is its signature in every release.
        check("cndevInit", unsafe { self.symbol::<unsafe extern "C" fn(i32) -> i32>("cndevInit")?(0) })
    }

    pub fn count(&self) -> Result<u32, CndevError> {
        let name = "cndevGetDeviceCount";
        let reply = fill(name, |reply| {
            // SAFETY: this is its signature in every release, and a Reply outsizes its struct.
            Ok(unsafe { self.symbol::<unsafe extern "C" fn(*mut Reply) -> i32>(name)?(reply) })
        });
        Ok(reply?.u32(4))
    }

    pub fn handle(&self, slot: u32) -> Result<Handle, CndevError> {
        let name = "cndevGetDeviceHandleByIndex";
        let mut handle = slot as i32;
        // SAFETY: this is its signature, and it writes one integer. Without it, the slot is the handle.
        unsafe {
            if let Ok(call) = self.symbol::<unsafe extern "C" fn(i32, *mut i32) -> i32>(name) {
                check(name, call(slot as i32, &raw mut handle))?;
            }
        }
        Ok(Handle(handle))
    }

    pub fn query(&self, call: Call, card: Handle) -> Result<Reply, CndevError> {
        type Signature = unsafe extern "C" fn(*mut Reply, i32) -> i32;
        // SAFETY: every Call has this signature, and a Reply outsizes its struct.
        fill(call.0, |reply| Ok(unsafe { self.symbol::<Signature>(call.0)?(reply, card.0) }))
    }

    pub fn query_port(&self, call: PortCall, card: Handle, port: i32) -> Result<Reply, CndevError> {
        type Signature = unsafe extern "C" fn(*mut Reply, i32, i32) -> i32;
        // SAFETY: every PortCall has this signature, and a Reply outsizes its struct.
        fill(call.0, |reply| Ok(unsafe { self.symbol::<Signature>(call.0)?(reply, card.0, port) }))
    }

    pub fn ports(&self, card: Handle) -> i32 {
        // SAFETY: this is its signature in every release.
        unsafe {
            self.symbol::<unsafe extern "C" fn(i32) -> i32>("cndevGetMLULinkPortNumber")
                .map_or(0, |call| call(card.0))
        }
    }

    pub fn model(&self, card: Handle) -> Option<String> {
        type Signature = unsafe extern "C" fn(i32) -> *const c_char;
        // SAFETY: both names have this signature, and give null or a C string that the library owns.
        unsafe {
            let call = self.symbol::<Signature>("cndevGetCardNameStringByDevId");
            let name = call.or_else(|_| self.symbol("getCardNameStringByDevId")).ok()?(card.0);
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    }

    /// # Safety
    ///
    /// `T` must be the function's type, and the result must not outlive `self`.
    unsafe fn symbol<T: Copy>(&self, name: &'static str) -> Result<T, CndevError> {
        // SAFETY: the caller vouches for both.
        unsafe { self.0.get::<T>(name.as_bytes()) }
            .map(|symbol| *symbol)
            .map_err(|_| CndevError::Missing(name))
    }
}

/// Makes a call that fills in a struct. Every struct but the V2 ones starts with the version that the caller
/// speaks.
fn fill(
    name: &'static str,
    call: impl Fn(*mut Reply) -> Result<i32, CndevError>,
) -> Result<Reply, CndevError> {
    for version in STRUCT_VERSIONS {
        let mut reply = Reply([0; _]);
        if !name.ends_with("V2") {
            reply.0[..4].copy_from_slice(&version.to_ne_bytes());
        }
        match call(&raw mut reply)? {
            UNSUPPORTED_VERSION => {}
            code => return check(name, code).map(|()| reply),
        }
    }
    Err(CndevError::Code(name, UNSUPPORTED_VERSION))
}

fn check(name: &'static str, code: i32) -> Result<(), CndevError> {
    if code == 0 { Ok(()) } else { Err(CndevError::Code(name, code)) }
}
