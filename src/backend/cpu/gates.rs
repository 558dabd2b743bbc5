//! The functions that gates are made of.

use super::simd::Simd;
use super::simd::math::{abs, clamp, exp, silu};
use crate::plan::Epilogue;

#[inline(always)]
pub(super) fn sigmoid<S: Simd>(s: S, x: S::V) -> S::V {
    s.div(s.splat(1.0), s.add(s.splat(1.0), exp(s, s.sub(s.zero(), x))))
}

/// `x * (c₀ + c₁x² + c₂x⁴ + …)`, with the coefficients given from the last to the first.
#[inline(always)]
fn odd_series<S: Simd, const N: usize>(s: S, x: S::V, coefficients: [f32; N]) -> S::V {
    let (square, mut sum) = (s.mul(x, x), s.zero());
    for coefficient in coefficients {
        sum = s.mul_add(sum, square, s.splat(coefficient));
    }
    s.mul(sum, x)
}

/// `ln(1 + exp(x))`, by way of `ln(1 + e) = 2 atanh(e / (2 + e))`.
#[inline(always)]
pub(super) fn softplus<S: Simd>(s: S, x: S::V) -> S::V {
    let e = exp(s, s.sub(s.zero(), abs(s, x)));
    let coefficients = [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0];
    s.add(s.max(s.zero(), x), odd_series(s, s.div(e, s.add(e, s.splat(2.0))), coefficients))
}

/// `cap * tanh(x / cap)`. Near zero the closed form would cancel.
#[inline(always)]
fn soft_cap<S: Simd>(s: S, x: S::V, cap: f32) -> S::V {
    let x = s.mul(x, s.splat(1.0 / cap));
    let near = odd_series(s, x, [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
    let far = s.mul_add(sigmoid(s, s.add(x, x)), s.splat(2.0), s.splat(-1.0));
    s.mul(s.select_less(abs(s, x), s.splat(0.25), near, far), s.splat(cap))
}

/// What a gated epilogue makes of its two halves.
#[inline(always)]
pub(super) fn gated<S: Simd>(s: S, epilogue: Epilogue, gate: S::V, up: S::V) -> S::V {
    match epilogue {
        Epilogue::ClampedSwiGlu { limit } => s.mul(silu(s, s.min(s.splat(limit), gate)), clamp(s, up, -limit, limit)),
        Epilogue::Situ { gate_cap, up_cap } => {
            let up = if let Some(cap) = up_cap { soft_cap(s, up, cap) } else { up };
            s.mul(s.mul(soft_cap(s, gate, gate_cap), sigmoid(s, gate)), up)
        }
        _ => s.mul(silu(s, gate), up),
    }
}
