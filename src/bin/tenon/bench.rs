//! `tenon bench`

use std::io::{self, Write};
use std::num::NonZero;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;
use tenon::{Model, OperationTime, Sequence, SequenceOptions};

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
    /// Also show what each kind of operation took, beside the machine's ceilings
    #[arg(long)]
    operations: bool,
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    operations: Vec<Operation>,
}

/// One kind of operation, over a mean run.
#[derive(Serialize)]
struct Operation {
    name: String,
    seconds: f64,
    bytes_per_second: f64,
    operations_per_second: f64,
}

#[derive(Serialize)]
struct Ceilings {
    bytes_per_second: f64,
    /// For `f32`, 16-bit integers and bytes.
    operations_per_second: [f64; 3],
}

#[derive(Serialize)]
struct Report {
    model: String,
    device: String,
    weights: WeightsChoice,
    precision: PrecisionChoice,
    weight_bytes: usize,
    load_seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    ceilings: Option<Ceilings>,
    results: Vec<Timing>,
}

/// Ids spread over the vocabulary, different for each stream.
fn tokens(model: &Model, stream: usize, count: usize) -> Vec<u32> {
    (0..count).map(|index| ((stream * 104_729 + index * 7_919 + 13) % model.vocab_size()) as u32).collect()
}

struct Run {
    seconds: f64,
    /// Read by a mean step.
    cache_bytes: usize,
    operations: Vec<OperationTime>,
}

fn time_once(model: &Model, Case { work, tokens: count, depth, batch }: Case, by_operation: bool) -> Result<Run> {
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
    let mut run = || -> Result<f64> {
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
        Ok(start.elapsed().as_secs_f64())
    };
    let (seconds, operations) = if by_operation { model.time_operations(run)? } else { (run(), Vec::new()) };
    Ok(Run { seconds: seconds?, cache_bytes: cache_bytes / steps, operations })
}

fn time(model: &Model, case: Case, arguments: &Arguments) -> Result<Timing> {
    // A short run first, so that the buffers are resident and the clock speed has settled.
    let tokens = case.tokens.min(if case.work == Work::Prefill { 256 } else { 2 });
    time_once(model, Case { tokens, depth: 0, ..case }, false)?;
    let repeat = arguments.repeat.get();
    let runs: Vec<_> = (0..repeat).map(|_| time_once(model, case, arguments.operations)).collect::<Result<_>>()?;
    let seconds: Vec<_> = runs.iter().map(|run| run.seconds).collect();
    let steps_per_second = (case.tokens * repeat) as f64 / seconds.iter().sum::<f64>();
    let step_bytes = (model.weight_bytes().per_step + runs[0].cache_bytes) as f64;
    let bytes_per_second = (case.work == Work::Decode).then_some(steps_per_second * step_bytes);
    let mean = |OperationTime { name, bytes, operations, .. }: &OperationTime| {
        let all = runs.iter().flat_map(|run| &run.operations).filter(|time| time.name == *name);
        let seconds = all.map(|time| time.seconds).sum::<f64>() / repeat as f64;
        Operation {
            name: name.clone(),
            seconds,
            bytes_per_second: bytes / seconds,
            operations_per_second: operations / seconds,
        }
    };
    let (tokens_per_second, operations) = (steps_per_second * case.batch as f64, runs[0].operations.iter().map(mean));
    Ok(Timing { case, tokens_per_second, bytes_per_second, seconds, operations: operations.collect() })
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
        ceilings: arguments.operations.then(|| model.engine().ceilings()).transpose()?.map(|measured| Ceilings {
            bytes_per_second: measured.bytes_per_second,
            operations_per_second: measured.operations_per_second,
        }),
        results: cases.into_iter().map(|case| time(&model, case, arguments)).collect::<Result<_>>()?,
    };
    let out = &mut io::stdout().lock();
    Ok(if arguments.json { writeln!(out, "{}", serde_json::to_string_pretty(&report)?) } else { report.print(out) }?)
}

impl Report {
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let megabytes = self.weight_bytes as f64 / 1e6;
        writeln!(out, "{}: {megabytes:.0} MB of weights, loaded in {:.2} s", self.device, self.load_seconds)?;
        if let Some(Ceilings { bytes_per_second, operations_per_second }) = &self.ceilings {
            let (reading, [floats, halves, bytes]) =
                (bytes_per_second / 1e9, operations_per_second.map(|rate| rate / 1e9));
            writeln!(
                out,
                "ceilings: {reading:.1} GB/s; GOP/s: {floats:.0} in f32, {halves:.0} in 16 bits, {bytes:.0} in 8"
            )?;
        }
        writeln!(out, "{:8}{:>8}{:>8}{:>8}{:>12}{:>8}", "work", "tokens", "depth", "batch", "tokens/s", "GB/s")?;
        for Timing {
            case: Case { work, tokens, depth, batch }, tokens_per_second, bytes_per_second, operations, ..
        } in &self.results
        {
            let work = if *work == Work::Prefill { "prefill" } else { "decode" };
            let gigabytes = bytes_per_second.map_or(String::new(), |rate| format!("{:.1}", rate / 1e9));
            writeln!(out, "{work:8}{tokens:8}{depth:8}{batch:8}{tokens_per_second:12.1}{gigabytes:>8}")?;
            let total: f64 = operations.iter().map(|operation| operation.seconds).sum();
            for Operation { name, seconds, bytes_per_second, operations_per_second } in operations {
                write!(out, "  {name:30}{:9.2} ms{:6.1}%", 1e3 * seconds, 100.0 * seconds / total)?;
                if *bytes_per_second > 0.0 {
                    write!(out, "{:8.1} GB/s{:7.0} GOP/s", bytes_per_second / 1e9, operations_per_second / 1e9)?;
                }
                writeln!(out)?;
            }
        }
        Ok(())
    }
}
