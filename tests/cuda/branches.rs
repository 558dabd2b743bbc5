//! Forking, rewinding, saving and restoring.

use tenon::{KvCache, ModelOptions, Sequence, SequenceOptions};

use crate::common::*;
use crate::{FAST, shared_cuda, with_room};

fn saved(sequence: &mut Sequence) -> Vec<u8> {
    let mut bytes = Vec::new();
    sequence.save(&mut bytes).unwrap();
    bytes
}

#[test]
#[ignore = "needs a card or the emulator"]
fn forked_rewound_and_restored_sequences_give_the_checkpoints_logits() {
    let (_shared, cuda) = shared_cuda();
    for name in ["llama32", "kimi-linear", "glm5-next-ct"] {
        let (model, case) = (cuda.load(fixture(name), EXACT).unwrap(), expected(name));
        let check = |sequence: &Sequence| {
            let error = worst_error(&[sequence.logits().unwrap().to_vec()], &case.logits[sequence.len() - 1..][..1]);
            assert!(error < 1e-4, "{name} at {}: {error}", sequence.len());
        };
        let mut original = with_room(&model, 40);
        original.prefill(&case.tokens[..9]).unwrap();
        original.prefill(&[&case.tokens[9..14], &[1; 7]].concat()).unwrap();
        original.rewind(14).unwrap();
        let fork = original.fork(SequenceOptions::default()).unwrap();
        let restored = model.restore(&saved(&mut original)[..], SequenceOptions::default()).unwrap();
        for mut sequence in [original, fork, restored] {
            check(&sequence);
            sequence.prefill(&case.tokens[14..23]).unwrap();
            check(&sequence);
            sequence.rewind(6).unwrap();
            check(&sequence);
        }
    }
}

/// Two sequences make the same calls, but for the tokens that they take back.
#[test]
#[ignore = "needs a card or the emulator"]
fn a_saved_state_holds_nothing_of_rewound_tokens() {
    let ((_shared, cuda), bytes) = (shared_cuda(), ModelOptions { kv_cache: KvCache::Q8, ..FAST });
    for (name, options) in [("llama32", EXACT), ("llama32", FAST), ("llama32", bytes), ("glm5-next-ct", FAST)] {
        let model = cuda.load(fixture(name), options).unwrap();
        let [first, second] = [8, 9].map(|secret| {
            let mut sequence = with_room(&model, 20);
            sequence.prefill(&[1, 2, 3, 4]).unwrap();
            (0..7).for_each(|_| sequence.decode(secret).unwrap());
            sequence.rewind(4).unwrap();
            sequence.decode(5).unwrap();
            saved(&mut sequence)
        });
        assert!(first == second, "{name} with {options:?}");
    }
}
