//! `tenon_model`

use std::ffi::{OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use bytemuck::{Pod, Zeroable};

use super::arguments::{c_string, choice, create, free, read_options, required};
use super::engine::tenon_engine;
use super::error::{boundary, tenon_error};
use crate::{Model, ModelOptions, Precision, Result, Weights};

/// Keep the checkpoint's values.
pub const TENON_WEIGHTS_STORED: u32 = 0;
/// Quantise the unquantised matrices at load, to about 8.1 bits a weight.
pub const TENON_WEIGHTS_Q8: u32 = 1;
/// Quantise the unquantised matrices at load, to about 4.6 bits a weight.
pub const TENON_WEIGHTS_Q4: u32 = 2;

/// Round activations and caches, within the documented quality budgets.
pub const TENON_PRECISION_FAST: u32 = 0;
/// Compute and cache in 32-bit floats.
pub const TENON_PRECISION_EXACT: u32 = 1;

/// Options of `tenon_model_load`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct tenon_model_options {
    /// `sizeof(tenon_model_options)`
    pub size: usize,
    /// A `TENON_WEIGHTS_` value.
    pub weights: u32,
    /// A `TENON_PRECISION_` value.
    pub precision: u32,
}

/// # Safety
/// As for [`read_options`].
pub(super) unsafe fn model_options(options: *const tenon_model_options) -> Result<ModelOptions> {
    // SAFETY: the caller's promise.
    let options = unsafe { read_options(options) }?;
    Ok(ModelOptions {
        weights: choice("weights", options.weights, &[Weights::Stored, Weights::Q8, Weights::Q4])?,
        precision: choice("precision", options.precision, &[Precision::Fast, Precision::Exact])?,
        ..ModelOptions::default()
    })
}

/// A model's weights, and its tokenizer if it has one.
pub struct tenon_model(pub(super) Model);

/// Loads the Hugging Face folder at `path`: `config.json` and safetensors files, and for the text calls
/// `tokenizer.json` or `tiktoken.model`. The files are not needed afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_model_load(
    engine: *mut tenon_engine,
    path: *const c_char,
    options: *const tenon_model_options,
    out: Option<&mut MaybeUninit<*mut tenon_model>>,
) -> *mut tenon_error {
    boundary(|| {
        create(out, || {
            // SAFETY: the ABI's contract.
            let (engine, path, options) =
                unsafe { (required(engine.as_ref(), "engine")?, c_string(path, "path")?, model_options(options)?) };
            engine.engine.load(OsStr::from_bytes(path.to_bytes()), options).map(tenon_model)
        })
    })
}

/// The number of token ids, and of logits.
#[unsafe(no_mangle)]
pub extern "C" fn tenon_model_vocab_size(model: Option<&tenon_model>) -> usize {
    model.map_or(0, |model| model.0.vocab_size())
}

/// The largest `max_tokens` that a sequence may have.
#[unsafe(no_mangle)]
pub extern "C" fn tenon_model_context_length(model: Option<&tenon_model>) -> usize {
    model.map_or(0, |model| model.0.context_length())
}

/// Whether the config, the generation config or the tokenizer config ends a text or a turn with `token`.
#[unsafe(no_mangle)]
pub extern "C" fn tenon_model_is_end_token(model: Option<&tenon_model>, token: i32) -> bool {
    model.is_some_and(|model| model.0.is_end_token(token.cast_unsigned()))
}

/// Frees the handle. The weights go once its sequences are freed too.
#[unsafe(no_mangle)]
pub extern "C" fn tenon_model_free(model: Option<Box<tenon_model>>) {
    free(model);
}
