//! Masks and positions.

use tenon::ErrorKind::{InvalidArgument, Unsupported};
use tenon::{CompileProfile, FlowOutput};

use super::*;

/// As in `generate_flows.py`.
const PARENTS: [Option<usize>; 7] = [None, None, Some(0), Some(0), Some(1), Some(2), Some(5)];
const PREFIX: usize = 62;

fn mask(past: usize, count: usize, sees: impl Fn(usize, usize) -> bool) -> Vec<bool> {
    (0..count * (past + count)).map(|at| sees(past + at / (past + count), at % (past + count))).collect()
}

#[test]
fn a_tree_gives_each_node_the_logits_of_its_own_path() {
    let path = |node| std::iter::successors(Some(node), |&node| PARENTS[node]);
    let tree = mask(PREFIX, 7, |own, other| other < PREFIX || path(own - PREFIX).any(|node| node == other - PREFIX));
    for case in Case::all() {
        let mut sequence = holding(&over(&case.model, case.flow().lm_head().custom_mask()), &case.tokens[..PREFIX]);
        case.check("tree", &sequence.forward(Input::tokens(&case.tokens[PREFIX..]).mask(&tree)).unwrap().rows.values);
        sequence.rewind(PREFIX + 2).unwrap();
        assert_fails(sequence.logits(), InvalidArgument, &["not known"]);
        sequence.rewind(PREFIX).unwrap();
        assert_eq!(logit_bits(&sequence), logit_bits(&holding(&case.model, &case.tokens[..PREFIX])));
    }
}

#[test]
fn tokens_can_see_both_ways_and_take_any_position() {
    for case in Case::all() {
        let (count, input) = (case.tokens.len(), Input::tokens(&case.tokens));
        let (everything, spread) = (vec![true; count * count], (0..).step_by(2).take(count).collect::<Vec<_>>());
        let flow = case.flow().custom_mask();
        case.check("both ways", &forward(&over(&case.model, flow.clone()), input.mask(&everything)).rows.values);
        let outputs = forward(&over(&case.model, flow.lm_head()), input.positions(&spread));
        case.check("every other position", &outputs.rows.values);
    }
}

#[test]
fn padding_on_either_side_changes_nothing_and_is_not_pooled() {
    for case in [engine(), reference()].map(|engine| Case::new(&engine, "llama32")) {
        let (count, pad) = (case.tokens.len(), 530);
        let padded = |before| [&vec![0; before], &case.tokens[..], &vec![0; pad - before]].concat();
        let real =
            |before: usize| mask(0, count + pad, |own, other| before <= other && other <= own && own < before + count);
        let (left, right, left_mask, right_mask) = (padded(pad), padded(0), real(pad), real(0));
        let run = |output| {
            let model = over(&case.model, case.flow().custom_mask().output(output));
            let inputs = [Input::tokens(&left).mask(&left_mask), Input::tokens(&right).mask(&right_mask)];
            let room = SequenceOptions { max_tokens: count + pad };
            let [mut a, mut b] = [(); 2].map(|()| model.sequence(room).unwrap());
            Sequence::forward_batch(&mut [(&mut a, inputs[0]), (&mut b, inputs[1])]).unwrap()
        };
        let (all, width) = (run(FlowOutput::Hidden), case.model.config().hidden_size());
        assert!(all.iter().flat_map(|outputs| &outputs.rows.values).all(|value| value.is_finite()));
        case.check("hidden", &all[0].rows.values);
        case.check("hidden", &all[1].rows.values[..count * width]);
        for output in [FlowOutput::MeanHidden, FlowOutput::LastHidden, FlowOutput::LastLogits] {
            let expected = listed(&case.run(case.flow().output(output)).rows);
            run(output).iter().for_each(|pooled| assert!(worst_error(&listed(&pooled.rows), &expected) < 1e-4));
        }
    }
}

#[test]
fn a_last_output_is_the_row_of_the_last_real_token_whatever_that_sees() {
    let (model, tokens) = (fast("llama32"), random_tokens(4, 40, 256));
    let causal = mask(0, 40, |own, other| other <= own && other < 25);
    let both_ways = mask(0, 40, |_, other| other < 25);
    let into_the_padding = mask(0, 40, |own, other| own < 25 || other < 25);
    for mask in [causal, both_ways, into_the_padding] {
        let run = |output| {
            let mut sequence = empty(&over(&model, Flow::new(model.config()).custom_mask().output(output)));
            (sequence.forward(Input::tokens(&tokens).mask(&mask)).unwrap().rows, sequence)
        };
        let ((all, _), (last, sequence)) = (run(FlowOutput::Logits), run(FlowOutput::LastLogits));
        assert_eq!((bits(&last.values), &logit_bits(&sequence)[..]), (bits(&all[24]), bits(&all[39])));
        assert_eq!(run(FlowOutput::LastHidden).0.values, &run(FlowOutput::Hidden).0[24]);
    }
}

#[test]
fn a_causal_mask_has_the_same_bits_as_none() {
    let (tokens, causal) = (random_tokens(3, 700, 256), mask(0, 700, |own, other| other <= own));
    for options in [EXACT, Default::default(), Q8_CACHE] {
        let model = engine().load(fixture("llama32"), options).unwrap();
        let model = over(&model, Flow::new(model.config()).custom_mask());
        assert_eq!(forward(&model, Input::tokens(&tokens).mask(&causal)), forward(&model, Input::tokens(&tokens)));
    }
}

#[test]
fn inputs_that_do_not_fit_are_refused() {
    let model = fast("llama32");
    let short = CompileProfile { chunk_tokens: 2, ..CompileProfile::PREFILL };
    let mut sequence = empty(&over(&model, Flow::new(model.config()).custom_mask().profile(short)));
    let input = Input::tokens(&[1, 2, 3]);
    assert_fails(empty(&model).forward(input.mask(&[true; 9])), InvalidArgument, &["custom_mask"]);
    assert_fails(sequence.forward(input.mask(&[true; 9])), Unsupported, &["sees a later one", "up to 2"]);
    for (input, cause) in [
        (input.mask(&[true; 8]), "3 rows of 3"),
        (input.positions(&[0, 1]), "2 positions"),
        (input.positions(&[0, 1, 4096]), "position 4096"),
        (Input::tokens(&[256]), "token 256"),
        (Input::tokens(&[]), "no tokens"),
        (Input::embeddings(&[0.0; 97]), "97 floats"),
        (Input::embeddings(&[f32::INFINITY; 96]), "infinity"),
    ] {
        assert_fails(sequence.forward(input), InvalidArgument, &[cause]);
    }
    assert!(sequence.is_empty());
}
