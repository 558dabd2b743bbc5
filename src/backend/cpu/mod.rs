//! The CPU back end: packed weights, kernels for the instruction set at hand, and the engine's own workers.

// Kernels index their small arrays alike, by token and panel.
#![allow(clippy::needless_range_loop)]

mod attention;
mod cached;
mod calibration;
mod ceilings;
mod coded;
mod expert_cache;
mod formats;
mod gates;
mod kernel;
mod layers;
mod layout;
mod linear;
mod loading;
mod machine;
mod matrix;
mod operands;
mod placement;
mod pool;
mod prefetch;
mod product;
mod program;
mod quantised;
mod rotation;
mod rows;
mod shared;
mod simd;
mod softmax;
mod tenancy;
mod tile;

use std::sync::Arc;

use matrix::Packed;
use parking_lot::Mutex;
use pool::Pool;
use program::CpuProgram;
pub(crate) use quantised::{Quantised, QuantisedRow, Quantiser};
use simd::Simd;

use super::{Backend, Ceilings, Program, Progress, WeightBytes};
use crate::error::error;
use crate::memory::{Allocator, Host};
use crate::plan::{Matrix, Plan};
use crate::{InstructionSet, KvDtype, ModelOptions, Result};

struct Cpu<S> {
    s: S,
    threads: usize,
    pool: Arc<Mutex<Pool>>,
}

impl<S: Simd> Backend for Cpu<S> {
    fn description(&self) -> String {
        let vbmi = if self.s.has_wide_look_up() { " and VBMI" } else { "" };
        format!("CPU, {}{vbmi}, {} thread{}", S::NAME, self.threads, if self.threads == 1 { "" } else { "s" })
    }

    fn allocator(&self) -> &dyn Allocator {
        &Host
    }

    fn measure(&self, plan: &Plan, options: ModelOptions) -> Result<(WeightBytes, KvDtype)> {
        let bytes = |index: usize| Packed::new(self.s, &plan.matrices[index], options, false, 0).size();
        Ok((WeightBytes::of(plan, bytes), program::kv_dtype(options)))
    }

    fn arithmetic(&self) -> Option<&str> {
        Some(S::NAME)
    }

    fn host_bytes(&self, matrix: &Matrix, options: ModelOptions) -> Option<usize> {
        Some(Packed::new(self.s, matrix, options, false, 0).size())
    }

    fn ceilings(&self) -> Result<Ceilings> {
        ceilings::measure(self.s, &mut self.pool.lock())
    }

    fn compile(&self, plan: &Plan, options: ModelOptions, progress: Progress<'_>) -> Result<Box<dyn Program>> {
        Ok(Box::new(CpuProgram::new(self.s, self.pool.clone(), plan, options, progress)?))
    }
}

/// Starts a back end with exactly `threads` threads, on the given instruction set or the best that there is.
pub(crate) fn create(threads: usize, wanted: Option<InstructionSet>) -> Result<Box<dyn Quantiser>> {
    // Unit tests compile the library again, and each set takes half a minute. The other tests try them all.
    const ALL_SETS: bool = !cfg!(test);
    fn boxed<S: Simd>(s: S, threads: usize, pool: &Arc<Mutex<Pool>>) -> Box<dyn Quantiser> {
        Box::new(Cpu { s, threads, pool: pool.clone() })
    }
    let pool = Arc::new(Mutex::new(Pool::new(threads)?));
    let start = |set: InstructionSet| match set {
        InstructionSet::Portable => Some(boxed(simd::Portable, threads, &pool)),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 if ALL_SETS => simd::Avx2::<false>::detect().map(|s| boxed(s, threads, &pool)),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::AvxVnni if ALL_SETS => simd::Avx2::<true>::detect().map(|s| boxed(s, threads, &pool)),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 if ALL_SETS => simd::Avx512::detect(false).map(|s| boxed(s, threads, &pool)),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512Vbmi if ALL_SETS => simd::Avx512::detect(true).map(|s| boxed(s, threads, &pool)),
        #[cfg(target_arch = "aarch64")]
        InstructionSet::Neon if ALL_SETS => simd::Neon::detect().map(|s| boxed(s, threads, &pool)),
        _ => None,
    };
    let candidates = InstructionSet::ALL.into_iter().filter(|&set| wanted.is_none_or(|wanted| wanted == set));
    let unsupported = || error!(Unsupported, "this processor lacks {:?}", wanted.unwrap_or(InstructionSet::Portable));
    candidates.rev().find_map(start).ok_or_else(unsupported)
}
