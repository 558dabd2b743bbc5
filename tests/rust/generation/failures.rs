//! Whatever goes wrong with a request goes wrong with it alone.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread;

use tenon::ErrorKind::{Cancelled, Internal, InvalidArgument, NotFinite, Template, Unsupported};
use tenon::{Constraint, Flow, FlowStage, Generator, GeneratorOptions, Log, Model, Prompt, Request, RequestOptions};

use super::support::*;
use crate::common::{Shape, assert_fails, engine};

fn drain(request: &Request) -> tenon::Result<()> {
    while request.pull()?.is_some() {}
    Ok(())
}

#[test]
fn bad_requests_are_refused_with_the_cause_while_another_runs() {
    let template = "{% if messages[0].role != 'user' %}{{ raise_exception('users first') }}{% endif %}Hi";
    let model = babbler_with(&[("chat_template.jinja", template)]);
    let generator = generator(&model);
    let sound = generator.start(Prompt::Tokens(&[9]), &seeded(20, 1)).unwrap();
    generator.step(5).unwrap();

    for (prompt, kind, cause) in [
        (Prompt::Chat("[{"), InvalidArgument, "not JSON"),
        (Prompt::Chat(r#"[{"role": "assistant", "content": ""}]"#), Template, "users first"),
        (Prompt::Text(""), InvalidArgument, "empty"),
        (Prompt::Tokens(&[1, 49_200]), InvalidArgument, "49200"),
    ] {
        assert_fails(generator.start(prompt, &greedy(1)), kind, &[cause]);
    }
    let constrained = |constraint| RequestOptions { constraint: Some(constraint), ..greedy(1) };
    let schema = |text: &str| constrained(Constraint::JsonSchema(text.into()));
    for (options, causes) in [
        (schema("{"), ["schema", "line 1"]),
        (schema(r#"{"type": "colour"}"#), ["schema", "colour"]),
        (schema(r#"{"type": "integer", "minimum": 5, "maximum": 4}"#), ["schema", "nsatisfiable"]),
        (schema(r##"{"$ref": "#/$defs/absent"}"##), ["schema", "absent"]),
        (schema(&"[".repeat(100_000)), ["schema", "recursion"]),
        (constrained(Constraint::Regex("(a".into())), ["regular expression", "unclosed"]),
        (constrained(Constraint::Regex(r"[^\s\S]".into())), ["regular expression", "no token"]),
        (constrained(Constraint::Regex("a".repeat(300_000))), ["300000 bytes", "limit"]),
        (constrained(Constraint::Grammar("start: absent".into())), ["grammar", "absent"]),
        (RequestOptions { top_p: Some(2.0), ..greedy(1) }, ["top_p", "2"]),
        (RequestOptions { repetition_penalty: Some(0.0), ..greedy(1) }, ["repetition_penalty", "0"]),
        (RequestOptions { presence_penalty: f32::NAN, ..greedy(1) }, ["presence_penalty", "NaN"]),
        (RequestOptions { logit_bias: vec![(3, f32::NAN)], ..greedy(1) }, ["logit_bias", "NaN"]),
        (RequestOptions { logit_bias: vec![(50_000, 1.0)], ..greedy(1) }, ["logit_bias", "50000"]),
        (RequestOptions { stop_tokens: vec![50_000], ..greedy(1) }, ["stop_tokens", "50000"]),
        (RequestOptions { stop_strings: vec![String::new()], ..greedy(1) }, ["stop string 0", "0 bytes"]),
        (RequestOptions { logprobs: Some(65), ..greedy(1) }, ["65", "64"]),
    ] {
        assert_fails(generator.start(Prompt::Text("Hi"), &options), InvalidArgument, &causes);
    }
    assert_eq!(read(&sound).tokens, by_plain_loop(&model, &[9], &seeded(20, 1)));
}

#[test]
fn a_long_chain_of_rules_needs_little_of_the_callers_stack() {
    let generator = generator(&BABBLER);
    for name in ["r", "T"] {
        let rules: String = (0..12_000).map(|rule| format!("{name}{rule}:(({name}{}))\n", rule + 1)).collect();
        let constraint = Some(Constraint::Grammar(format!("start: {name}0\n{rules}{name}12000: /x{{30}}/")));
        let ask = || answer(&generator, Prompt::Text("Hi"), &RequestOptions { constraint, ..greedy(0) }).text;
        let text = thread::scope(|scope| {
            thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, ask).unwrap().join()
        });
        assert_eq!(text.unwrap(), "x".repeat(30));
    }
}

#[test]
fn what_needs_text_is_refused_without_a_tokenizer() {
    let (generator, tokens) = (generator(&load("llama32")), Prompt::Tokens(&[1]));
    let stopping = RequestOptions { stop_strings: vec!["a".into()], ..greedy(1) };
    for (prompt, options) in [(Prompt::Text("a"), greedy(1)), (tokens, stopping), (tokens, dictated("a", 1))] {
        assert_fails(generator.start(prompt, &options), Unsupported, &["tokenizer"]);
    }
}

#[test]
fn nan_logits_and_cancellation_leave_the_rest_of_the_batch_as_it_was() {
    // Only token 0 has the first channel, whose product with the gain overflows.
    let mut values = Shape::SMALL.values(4);
    for (name, _, values) in &mut values {
        if name.contains("embed") {
            values.iter_mut().step_by(Shape::SMALL.hidden).for_each(|value| *value = 0.0);
            values[0] = 100.0;
        } else if name == "model.layers.0.input_layernorm.weight" {
            values[0] = 3e38;
        }
    }
    let model = engine().load_built(Shape::SMALL.build_from(values), Default::default()).unwrap();
    let generator = generator_with(&model, GeneratorOptions { max_running: 4, ..Default::default() });
    let start = |prompt: &[u32], options| generator.start(Prompt::Tokens(prompt), &options).unwrap();
    let poisoned = start(&[5, 6, 7], RequestOptions { logit_bias: vec![(0, 1e3)], ..seeded(9, 1) });
    let [broken, sound, running, queued] = [0, 8, 9, 10].map(|last| start(&[5, 6, last], greedy(20)));
    queued.cancel();
    running.pull().unwrap().unwrap();
    running.cancel();

    assert_eq!(read(&sound).tokens, by_plain_loop(&model, &[5, 6, 8], &greedy(20)));
    assert_eq!(poisoned.pull().unwrap().unwrap().token, 0);
    for (request, kind) in [(poisoned, NotFinite), (broken, NotFinite), (running, Cancelled), (queued, Cancelled)] {
        assert_fails(request.pull(), kind, &[]);
        assert_fails(request.poll(), kind, &[]);
    }
    assert_eq!((generator.counters().failed_requests, generator.counters().finished_requests), (4, 1));
    assert_eq!(continuation(&generator, &[5, 6, 7], &greedy(1)).tokens, by_plain_loop(&model, &[5, 6, 7], &greedy(1)));
}

/// Runs `first` before the layers, and counts the times that a step gets past them.
fn watched(model: &Model, first: impl Fn(usize) + Send + Sync + 'static) -> (Generator, Arc<AtomicUsize>) {
    let passes = Arc::new(AtomicUsize::new(0));
    let counted = passes.clone();
    let before = FlowStage::call("before", move |seen| {
        first(seen.position);
        Ok(())
    });
    let after = FlowStage::call("after", move |_| {
        counted.fetch_add(1, SeqCst);
        Ok(())
    });
    let flow = Flow::new(model.config()).last_token_logits().before_layers([before]).after_layers([after]);
    (generator(&model.with_flow(&flow.assemble().unwrap()).unwrap()), passes)
}

#[test]
fn another_thread_stops_a_long_prompt_within_a_step_and_its_work_is_kept() {
    let (model, prompt, request) = (load("llama32"), [7; 2000], Arc::new(OnceLock::<Request>::new()));
    let shared = Arc::downgrade(&request);
    let (generator, passes) = watched(&model, move |position| {
        if let (512, Some(request)) = (position, shared.upgrade()) {
            thread::spawn(move || request.get().unwrap().cancel()).join().unwrap();
        }
    });
    let started = request.get_or_init(|| generator.start(Prompt::Tokens(&prompt), &greedy(5)).unwrap());
    assert_fails(started.pull(), Cancelled, &[]);
    assert_eq!(passes.load(SeqCst), 2);

    let again = continuation(&generator, &prompt, &greedy(5));
    assert_eq!((again.tokens, again.finish.usage.cached_tokens), (by_plain_loop(&model, &prompt, &greedy(5)), 512));
}

#[test]
fn threads_that_cancel_or_drop_their_requests_hang_nobody() {
    let model = load("kimi-linear");
    let generator = generator_with(&model, GeneratorOptions { max_running: 3, ..Default::default() });
    let wanted = by_plain_loop(&model, &[3; 50], &seeded(12, 1));
    let client = |client: usize| {
        for round in 0..12 {
            let request = generator.start(Prompt::Tokens(&[3; 50]), &seeded(12, 1)).unwrap();
            let tokens: Vec<_> = (0..=round).map(|_| request.pull().unwrap().unwrap().token).collect();
            assert_eq!(tokens, wanted[..=round]);
            if (client + round).is_multiple_of(2) {
                request.cancel();
                assert!(drain(&request).err().is_none_or(|error| error.kind() == Cancelled));
            }
        }
    };
    thread::scope(|scope| (0..8).for_each(|index| drop(scope.spawn(move || client(index)))));
    assert_eq!(generator.step(usize::MAX).unwrap(), 0);
    let counters = generator.counters();
    assert_eq!((counters.finished_requests + counters.failed_requests, counters.running_requests), (96, 0));
}

#[test]
fn a_panic_in_a_step_fails_its_requests_and_the_generator_goes_on() {
    let log = Log::to(|_, message| assert!(!message.starts_with("request 2 runs"), "a faulty listener"));
    let generator = generator_with(&load("llama32"), GeneratorOptions { log, ..Default::default() });
    for request in [1, 2].map(|token| generator.start(Prompt::Tokens(&[token]), &greedy(3)).unwrap()) {
        assert_fails(drain(&request), Internal, &["a faulty listener"]);
    }
    assert_eq!(continuation(&generator, &[1], &greedy(3)).tokens.len(), 3);
}
