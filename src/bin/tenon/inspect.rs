//! `tenon inspect`

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use indicatif::{HumanBytes, HumanCount};
use serde_json::{Map, json};

use crate::loading::ModelArguments;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let found = arguments.model.inspect()?;
    let mut out = io::stdout().lock();
    if arguments.json {
        let formats: Map<_, _> = found.formats.iter().map(|f| (f.dtype.to_string(), f.weights.into())).collect();
        let report = json!({
            "family": found.family,
            "formats": formats,
            "vocab_size": found.vocab_size,
            "context_length": found.context_length,
            "weight_bytes": found.weight_bytes.total,
            "weight_bytes_per_step": found.weight_bytes.per_step,
            "least_weight_bytes": found.least_weight_bytes,
            "memory_budget": found.memory_budget,
            "cache_bytes_per_token": found.cache_bytes_per_token,
            "state_bytes": found.state_bytes,
        });
        return Ok(writeln!(out, "{report:#}")?);
    }
    let (bytes, count) = (|bytes: usize| HumanBytes(bytes as u64), |count: usize| HumanCount(count as u64));
    writeln!(out, "family      {}", found.family)?;
    for format in &found.formats {
        writeln!(out, "{:12}{} weights", format.dtype.to_string(), count(format.weights))?;
    }
    writeln!(out, "vocabulary  {} tokens", count(found.vocab_size))?;
    writeln!(out, "context     {} tokens", count(found.context_length))?;
    let (total, per_step) = (bytes(found.weight_bytes.total), bytes(found.weight_bytes.per_step));
    writeln!(out, "in memory   {total}, of which a token reads {per_step}")?;
    if let Some(budget) = found.memory_budget {
        let least = found.least_weight_bytes;
        let verdict = match budget {
            _ if budget < least => format!("too little; it needs {}", bytes(least)),
            _ if budget < found.weight_bytes.total => "experts would be read from the disk".into(),
            _ => "it fits".into(),
        };
        writeln!(out, "budget      {}: {verdict}", bytes(budget))?;
    }
    writeln!(
        out,
        "a sequence  {}, and {} bytes a token",
        bytes(found.state_bytes),
        count(found.cache_bytes_per_token)
    )?;
    Ok(())
}
