//! `tenon_engine`

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

use bytemuck::{Pod, Zeroable};

use super::arguments::{choice, create, free, read_options};
use super::error::{boundary, tenon_error};
use crate::{Device, Engine, EngineOptions};

/// The best device that is known to work: today the CPU.
pub const TENON_DEVICE_AUTO: u32 = 0;
/// The CPU, with the best instruction set that it has.
pub const TENON_DEVICE_CPU: u32 = 1;
/// An NVIDIA GPU.
pub const TENON_DEVICE_CUDA: u32 = 2;

/// Options of `tenon_engine_create`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct tenon_engine_options {
    /// `sizeof(tenon_engine_options)`
    pub size: usize,
    /// A `TENON_DEVICE_` value.
    pub device: u32,
    /// The most threads that work on a call, the caller's included. Zero, or more than the process may use by its
    /// affinity and CPU quota, means as many as it may use.
    pub threads: u32,
}

/// A device and its workers. Its models take turns on them, a step at a time.
pub struct tenon_engine {
    pub(super) engine: Engine,
    description: CString,
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn tenon_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Starts an engine. Its workers sleep until there is work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_engine_create(
    options: *const tenon_engine_options,
    out: Option<&mut MaybeUninit<*mut tenon_engine>>,
) -> *mut tenon_error {
    boundary(|| {
        create(out, || {
            // SAFETY: the ABI's contract.
            let options = unsafe { read_options(options) }?;
            let device = choice("device", options.device, &[Device::Auto, Device::Cpu, Device::Cuda])?;
            let engine =
                Engine::new(EngineOptions { device, threads: options.threads as usize, instruction_set: None })?;
            Ok(tenon_engine { description: CString::new(engine.description()).unwrap_or_default(), engine })
        })
    })
}

/// The device in use: `TENON_DEVICE_CPU` or `TENON_DEVICE_CUDA`.
#[unsafe(no_mangle)]
pub extern "C" fn tenon_engine_device(engine: Option<&tenon_engine>) -> u32 {
    match engine.map(|handle| handle.engine.device()) {
        None => TENON_DEVICE_AUTO,
        Some(Device::Cuda) => TENON_DEVICE_CUDA,
        Some(_) => TENON_DEVICE_CPU,
    }
}

/// The device in words, such as "CPU, AVX2, 8 threads", valid until the handle is freed.
#[unsafe(no_mangle)]
pub extern "C" fn tenon_engine_description(engine: Option<&tenon_engine>) -> *const c_char {
    engine.map_or(c"", |handle| &handle.description).as_ptr()
}

/// Frees the handle. The workers stop once its models and their sequences are freed too.
#[unsafe(no_mangle)]
pub extern "C" fn tenon_engine_free(engine: Option<Box<tenon_engine>>) {
    free(engine);
}
