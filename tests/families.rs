//! Kimi K3, Kimi-Linear, GLM-5-Next and DeepSeek-V3 against their makers' logits.

mod common;

use common::*;

#[test]
fn exact_mode_is_within_1e4_at_every_position() {
    for engine in [reference()].into_iter().chain(cpu_engines(0)) {
        for name in EXPERT_CHECKPOINTS {
            let (model, case) = (engine.load(fixture(name), EXACT).unwrap(), expected(name));
            for logits in [logits_by_prefill(&model, &case.tokens), logits_by_decode(&model, &case.tokens)] {
                let error = worst_error(&logits, &case.logits);
                assert!(error < 1e-4, "{name} on {}: {error}", engine.description());
            }
        }
    }
}
