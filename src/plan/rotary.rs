//! Rotary position embedding, with all scaling already folded into its frequencies.

/// Components `i` and `i + frequencies.len()` of a head turn together, by `position * frequencies[i]`.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Rotary {
    pub frequencies: Vec<f32>,
    /// Multiplies both cosine and sine.
    pub magnitude: f32,
}

impl Rotary {
    /// Writes a cosine for each frequency, then a sine for each.
    pub fn turns(&self, position: usize, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
            // The angle is rounded to f32 as it was in training.
            let (s, c) = (position as f32 * frequency).sin_cos();
            (*cosine, *sine) = (c * self.magnitude, s * self.magnitude);
        }
    }

    /// Turns one head by the output of [`Self::turns`].
    #[inline(always)]
    pub fn apply(turns: &[f32], head: &mut [f32]) {
        let (cosines, sines) = turns.split_at(turns.len() / 2);
        let (firsts, seconds) = head.split_at_mut(cosines.len());
        for (((a, b), cosine), sine) in firsts.iter_mut().zip(seconds).zip(cosines).zip(sines) {
            (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
        }
    }
}
