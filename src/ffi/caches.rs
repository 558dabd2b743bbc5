//! Forking, rewinding, saving and restoring a `tenon_sequence`.

use std::ffi::{c_char, c_void};
use std::io;
use std::mem::MaybeUninit;

use super::arguments::{create, path, required, slice, write_all};
use super::error::{boundary, tenon_error};
use super::model::tenon_model;
use super::sequence::{lock, new_sequence, tenon_sequence, tenon_sequence_options};
use crate::error::ensure;

/// Makes an independent copy. Zero options mean those of the original.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_sequence_fork(
    sequence: *mut tenon_sequence,
    options: *const tenon_sequence_options,
    out: Option<&mut MaybeUninit<*mut tenon_sequence>>,
) -> *mut tenon_error {
    // SAFETY: the ABI's contract.
    boundary(|| create(out, || unsafe { new_sequence(options, |options| lock(sequence)?.fork(options)) }))
}

/// Keeps the first `length` tokens, with the logits after the last of them.
///
/// That token is run again. With recurrent state, so are those since the nearest snapshot. A token that was seeded or
/// masked cannot be, which leaves the logits unknown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_sequence_rewind(sequence: *mut tenon_sequence, length: usize) -> *mut tenon_error {
    // SAFETY: the ABI's contract.
    boundary(|| unsafe { lock(sequence) }?.rewind(length))
}

/// Empties a sequence. Its memory stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_sequence_reset(sequence: *mut tenon_sequence) -> *mut tenon_error {
    // SAFETY: the ABI's contract.
    boundary(|| unsafe { lock(sequence) }.map(|mut sequence| sequence.reset()))
}

/// The bytes that saving it would take now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_sequence_saved_size(sequence: *const tenon_sequence) -> usize {
    // SAFETY: the ABI's contract.
    unsafe { lock(sequence) }.map_or(0, |sequence| sequence.saved_bytes())
}

/// The rest of a buffer that need not be initialised.
struct Unwritten(*mut u8, usize);

impl io::Write for Unwritten {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = bytes.len().min(self.1);
        // SAFETY: the buffer has room for that many.
        unsafe { write_all(&bytes[..count], self.0) };
        *self = Self(self.0.wrapping_add(count), self.1 - count);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes the state to `buffer`, which must have room for `tenon_sequence_saved_size`, and its size to `written`
/// unless that is null. The state holds the sequence's tokens, and nothing of any that were rewound.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_sequence_save(
    sequence: *mut tenon_sequence,
    buffer: *mut c_void,
    capacity: usize,
    written: Option<&mut MaybeUninit<usize>>,
) -> *mut tenon_error {
    boundary(|| {
        // SAFETY: the ABI's contract.
        let mut sequence = unsafe { lock(sequence) }?;
        let needed = sequence.saved_bytes();
        ensure!(!buffer.is_null(), InvalidArgument, "`buffer` is null");
        ensure!(capacity >= needed, InvalidArgument, "`capacity` is {capacity}, but the state has {needed} bytes");
        sequence.save(Unwritten(buffer.cast(), capacity))?;
        written.map(|written| written.write(needed));
        Ok(())
    })
}

/// Writes the state to a file that only its owner may read. Whatever happens, `path` has its old contents or all of the
/// new.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_sequence_save_file(
    sequence: *mut tenon_sequence,
    path: *const c_char,
) -> *mut tenon_error {
    // SAFETY: the ABI's contract.
    boundary(|| unsafe { lock(sequence)?.save_file(self::path(path)?) })
}

/// Makes a sequence from a saved state. A `max_tokens` of zero means that of the saved one. A state that is cut,
/// damaged, or from another model, flow or options fails with `TENON_ERROR_INVALID_STATE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_sequence_restore(
    model: Option<&tenon_model>,
    state: *const c_void,
    size: usize,
    options: *const tenon_sequence_options,
    out: Option<&mut MaybeUninit<*mut tenon_sequence>>,
) -> *mut tenon_error {
    boundary(|| {
        // SAFETY: the ABI's contract.
        let (model, state) = (required(model, "model")?, unsafe { slice(state.cast::<u8>(), size, "state") }?);
        // SAFETY: the ABI's contract.
        create(out, || unsafe { new_sequence(options, |options| model.0.restore(state, options)) })
    })
}

/// `tenon_sequence_restore` from a file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_sequence_restore_file(
    model: Option<&tenon_model>,
    path: *const c_char,
    options: *const tenon_sequence_options,
    out: Option<&mut MaybeUninit<*mut tenon_sequence>>,
) -> *mut tenon_error {
    boundary(|| {
        // SAFETY: the ABI's contract.
        let (model, path) = (required(model, "model")?, unsafe { self::path(path) }?);
        // SAFETY: the ABI's contract.
        create(out, || unsafe { new_sequence(options, |options| model.0.restore_file(path, options)) })
    })
}
