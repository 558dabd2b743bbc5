//! `tenon_sequence`

use bytemuck::{Pod, Zeroable};
use parking_lot::{Mutex, MutexGuard};
use std::mem::MaybeUninit;

use super::arguments::{create, free, read_options, required, slice, token_ids};
use super::error::{boundary, tenon_error};
use super::model::tenon_model;
use crate::error::{bail, ensure};
use crate::{Result, Sequence, SequenceOptions};

/// Options of `tenon_sequence_create`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct tenon_sequence_options {
    /// `sizeof(tenon_sequence_options)`
    pub size: usize,
    /// The most tokens that the sequence can hold. Zero means the model's context length, up to 8,192.
    pub max_tokens: usize,
}

/// One text in progress: its cache, and the logits after its last token.
pub struct tenon_sequence(Mutex<Sequence>);

/// Waits for any other call on the sequence.
///
/// # Safety
/// `sequence` must be null or a live handle.
pub(super) unsafe fn lock<'a>(sequence: *const tenon_sequence) -> Result<MutexGuard<'a, Sequence>> {
    // SAFETY: the caller's promise.
    Ok(required(unsafe { sequence.as_ref() }, "sequence")?.0.lock())
}

/// Starts an empty sequence. Its cache is reserved now, and becomes resident as tokens arrive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_sequence_create(
    model: *mut tenon_model,
    options: *const tenon_sequence_options,
    out: Option<&mut MaybeUninit<*mut tenon_sequence>>,
) -> *mut tenon_error {
    boundary(|| {
        create(out, || {
            // SAFETY: the ABI's contract.
            let (model, options) = unsafe { (required(model.as_ref(), "model")?, read_options(options)?) };
            Ok(tenon_sequence(Mutex::new(model.0.sequence(SequenceOptions { max_tokens: options.max_tokens })?)))
        })
    })
}

/// Appends `count` tokens, at least one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_prefill(
    sequence: *mut tenon_sequence,
    tokens: *const i32,
    count: usize,
) -> *mut tenon_error {
    // SAFETY: the ABI's contract.
    boundary(|| unsafe { lock(sequence)?.prefill(token_ids(tokens, count)?) })
}

/// Appends one token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_decode(sequence: *mut tenon_sequence, token: i32) -> *mut tenon_error {
    // SAFETY: the ABI's contract.
    boundary(|| unsafe { lock(sequence) }?.decode(token.cast_unsigned()))
}

/// Appends `tokens[i]` to `sequences[i]`, in one pass over the weights for every 256 sequences. They must be
/// distinct, and of one model. If one of them cannot take its token, none does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_decode_batch(
    sequences: *const *mut tenon_sequence,
    tokens: *const i32,
    count: usize,
) -> *mut tenon_error {
    boundary(|| {
        // SAFETY: the ABI's contract.
        let (handles, tokens) = unsafe { (slice(sequences, count, "sequences")?, token_ids(tokens, count)?) };
        // Locks are taken in the order of their addresses, so that overlapping batches cannot deadlock.
        let mut order: Vec<usize> = (0..count).collect();
        order.sort_by_key(|&index| handles[index]);
        if let Some(index) = handles.iter().position(|handle| handle.is_null()) {
            bail!(InvalidArgument, "`sequences[{index}]` is null");
        }
        for &[a, b] in order.array_windows() {
            ensure!(handles[a] != handles[b], InvalidArgument, "`sequences[{a}]` and `sequences[{b}]` are the same");
        }
        // SAFETY: the ABI's contract.
        let locked = order.iter().map(|&index| Ok((index, unsafe { lock(handles[index]) }?)));
        let mut guards = locked.collect::<Result<Vec<_>>>()?;
        guards.sort_unstable_by_key(|(index, _)| *index);
        Sequence::decode_batch(&mut guards.iter_mut().map(|(_, guard)| &mut **guard).collect::<Vec<_>>(), tokens)
    })
}

/// Writes the logits after the last token: `tenon_model_vocab_size` floats, for which `out` must have `capacity`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tenon_sequence_logits(
    sequence: *mut tenon_sequence,
    out: *mut f32,
    capacity: usize,
) -> *mut tenon_error {
    boundary(|| {
        // SAFETY: the ABI's contract.
        let sequence = unsafe { lock(sequence) }?;
        let needed = sequence.model().vocab_size();
        ensure!(!out.is_null(), InvalidArgument, "`out` is null");
        ensure!(capacity >= needed, InvalidArgument, "`capacity` is {capacity}, but there are {needed} logits");
        let logits = sequence.logits()?;
        // SAFETY: `out` has room for `capacity` floats. They are copied as bytes, so it need not be aligned.
        unsafe { out.cast::<u8>().copy_from_nonoverlapping(logits.as_ptr().cast(), size_of_val(&*logits)) };
        Ok(())
    })
}

/// The number of tokens that it holds.
#[unsafe(no_mangle)]
pub extern "C" fn tenon_sequence_length(sequence: Option<&tenon_sequence>) -> usize {
    sequence.map_or(0, |sequence| sequence.0.lock().len())
}

/// The most tokens that it can hold.
#[unsafe(no_mangle)]
pub extern "C" fn tenon_sequence_max_tokens(sequence: Option<&tenon_sequence>) -> usize {
    sequence.map_or(0, |sequence| sequence.0.lock().max_tokens())
}

/// Frees a sequence and its cache.
#[unsafe(no_mangle)]
pub extern "C" fn tenon_sequence_free(sequence: Option<Box<tenon_sequence>>) {
    free(sequence);
}
