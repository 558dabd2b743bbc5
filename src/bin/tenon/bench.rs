//! `tenon bench`

use std::io::{self, Write};
use std::num::NonZero;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;
use tenon::{Model, Sequence, SequenceOptions};

use crate::loading::{ModelArguments, PrecisionChoice, WeightsChoice};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Prompt lengths to time; 0 for none
    #[arg(long, value_delimiter = ',', default_value = "512")]
    prefill: Vec<usize>,
    /// Numbers of decode steps to time, each with all its logits; 0 for none
    #[arg(long, value_delimiter = ',', default_value = "64")]
    decode: Vec<usize>,
    /// Tokens that are in the cache before the clock starts
    #[arg(long, value_delimiter = ',', default_value = "0")]
    depth: Vec<usize>,
    /// Sequences that decode together
    #[arg(long, value_delimiter = ',', default_value = "1")]
    batch: Vec<NonZero<usize>>,
    /// Timed runs of each case; their mean is reported
    #[arg(long, default_value = "3")]
    repeat: NonZero<usize>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Work {
    Prefill,
    Decode,
}

#[derive(Clone, Copy, Serialize)]
struct Case {
    work: Work,
    tokens: usize,
    depth: usize,
    batch: usize,
}

#[derive(Serialize)]
struct Timing {
    #[serde(flatten)]
    case: Case,
    tokens_per_second: f64,
    /// Weights and cache read by decoding. Prefill is bound by arithmetic instead.
    bytes_per_second: Option<f64>,
    seconds: Vec<f64>,
}

#[derive(Serialize)]
struct Report {
    model: String,
    device: String,
    weights: WeightsChoice,
    precision: PrecisionChoice,
    weight_bytes: usize,
    load_seconds: f64,
    results: Vec<Timing>,
}

/// Ids spread over the vocabulary, different for each stream.
fn tokens(model: &Model, stream: usize, count: usize) -> Vec<u32> {
    (0..count).map(|index| ((stream * 104_729 + index * 7_919 + 13) % model.vocab_size()) as u32).collect()
}

/// Seconds taken, and cache bytes read by a mean step.
fn time_once(model: &Model, Case { work, tokens: count, depth, batch }: Case) -> Result<(f64, usize)> {
    let mut sequences = Vec::new();
    for stream in 0..batch {
        let mut sequence = model.sequence(SequenceOptions { max_tokens: depth.saturating_add(count) })?;
        if depth > 0 {
            sequence.prefill(&tokens(model, stream, depth))?;
        }
        sequences.push(sequence);
    }
    let mut sequences: Vec<&mut Sequence> = sequences.iter_mut().collect();
    let (per_step, steps) = if work == Work::Prefill { (count, 1) } else { (batch, count) };
    let (inputs, mut cache_bytes) = (tokens(model, batch, per_step * steps), 0);
    let start = Instant::now();
    for step in inputs.chunks(per_step) {
        match work {
            Work::Prefill => sequences[0].prefill(step)?,
            Work::Decode => Sequence::decode_batch(&mut sequences, step)?,
        }
        for sequence in &sequences {
            std::hint::black_box(sequence.logits()?);
            cache_bytes += sequence.used_bytes();
        }
    }
    Ok((start.elapsed().as_secs_f64(), cache_bytes / steps))
}

fn time(model: &Model, case: Case, repeat: usize) -> Result<Timing> {
    // A short run first, so that the buffers are resident and the clock speed has settled.
    time_once(
        model,
        Case { tokens: case.tokens.min(if case.work == Work::Prefill { 256 } else { 2 }), depth: 0, ..case },
    )?;
    let (seconds, cache_bytes): (Vec<_>, Vec<_>) =
        (0..repeat).map(|_| time_once(model, case)).collect::<Result<_>>()?;
    let steps_per_second = (case.tokens * repeat) as f64 / seconds.iter().sum::<f64>();
    let step_bytes = (model.weight_bytes().per_step + cache_bytes[0]) as f64;
    let bytes_per_second = (case.work == Work::Decode).then_some(steps_per_second * step_bytes);
    Ok(Timing { case, tokens_per_second: steps_per_second * case.batch as f64, bytes_per_second, seconds })
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut cases = Vec::new();
    for &depth in &arguments.depth {
        cases.extend(arguments.prefill.iter().map(|&tokens| Case { work: Work::Prefill, tokens, depth, batch: 1 }));
        for batch in arguments.batch.iter().map(|batch| batch.get()) {
            cases.extend(arguments.decode.iter().map(|&tokens| Case { work: Work::Decode, tokens, depth, batch }));
        }
    }
    cases.retain(|case| case.tokens > 0);

    let source = arguments.model.prepare()?;
    let start = Instant::now();
    let model = source.load(arguments.model.options())?;
    let load_seconds = start.elapsed().as_secs_f64();
    for Case { tokens, depth, .. } in &cases {
        let context = model.context_length();
        ensure!(
            depth.saturating_add(*tokens) <= context,
            "{tokens} tokens after {depth} exceed the context of {context}"
        );
    }
    let report = Report {
        model: arguments.model.model.display().to_string(),
        device: model.engine().description(),
        weights: arguments.model.weights,
        precision: arguments.model.precision,
        weight_bytes: model.weight_bytes().total,
        load_seconds,
        results: cases.into_iter().map(|case| time(&model, case, arguments.repeat.get())).collect::<Result<_>>()?,
    };
    let out = &mut io::stdout().lock();
    Ok(if arguments.json { writeln!(out, "{}", serde_json::to_string_pretty(&report)?) } else { report.print(out) }?)
}

impl Report {
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let megabytes = self.weight_bytes as f64 / 1e6;
        writeln!(out, "{}: {megabytes:.0} MB of weights, loaded in {:.2} s", self.device, self.load_seconds)?;
        writeln!(out, "{:8}{:>8}{:>8}{:>8}{:>12}{:>8}", "work", "tokens", "depth", "batch", "tokens/s", "GB/s")?;
        for Timing { case: Case { work, tokens, depth, batch }, tokens_per_second, bytes_per_second, .. } in
            &self.results
        {
            let work = if *work == Work::Prefill { "prefill" } else { "decode" };
            let gigabytes = bytes_per_second.map_or(String::new(), |rate| format!("{:.1}", rate / 1e9));
            writeln!(out, "{work:8}{tokens:8}{depth:8}{batch:8}{tokens_per_second:12.1}{gigabytes:>8}")?;
        }
        Ok(())
    }
}
