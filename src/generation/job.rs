//! A request as the scheduler sees it: the tokens so far, and how to get the next.

use std::time::Instant;

use super::chooser::{Chooser, Logits, Scratch};
use super::constraint::Guide;
use super::drafter::Drafter;
use super::writer::Writer;
use super::{Finish, FinishReason, Piece, Prompt, RequestOptions, Usage};
use crate::error::ensure;
use crate::numbers::check_tokens;
use crate::{Cancel, ChatPrompt, Model, ReplyParser, Result, TextOptions};

pub(super) struct Job {
    /// Counts from 1, in the order of arrival.
    pub id: u64,
    pub cancel: Cancel,
    /// The prompt, then the answer.
    pub tokens: Vec<u32>,
    /// The most tokens that its sequence will hold. The answer's last is never among them.
    pub longest: usize,
    pub usage: Usage,
    max_tokens: usize,
    started: Instant,
    chooser: Chooser,
    writer: Writer,
    drafter: Option<Drafter>,
}

impl Job {
    /// All that can be wrong with a request is found here, on the caller's thread.
    pub fn new(
        model: &Model,
        context_tokens: usize,
        prompt: Prompt<'_>,
        options: &RequestOptions,
        guide: impl FnOnce() -> Result<Option<Guide>>,
    ) -> Result<Self> {
        let started = Instant::now();
        let (tokens, reply) = match prompt {
            Prompt::Text(text) => (model.tokenizer()?.encode(text, TextOptions::default())?, None),
            Prompt::Tokens(tokens) => (tokens.to_vec(), None),
            Prompt::Chat(json) => {
                let ChatPrompt { tokens, reply, .. } = model.tokenizer()?.chat(json)?;
                (tokens, Some(reply))
            }
        };
        let length = tokens.len();
        ensure!(length > 0, InvalidArgument, "the prompt is empty");
        ensure!(
            length <= context_tokens,
            ContextFull,
            "the prompt has {length} tokens; the context is {context_tokens}"
        );
        check_tokens(&tokens, model.vocab_size())?;
        let reply = if reply.is_some() { reply } else { continuation_parser(model, &tokens)? };
        let max_tokens = if options.max_tokens == 0 { usize::MAX } else { options.max_tokens };
        Ok(Self {
            id: 0,
            cancel: Cancel::default(),
            longest: (length - 1).saturating_add(max_tokens).min(context_tokens),
            usage: Usage { prompt_tokens: length, ..Usage::default() },
            max_tokens,
            started,
            writer: Writer::new(model, options, reply)?,
            chooser: Chooser::new(model, options, &tokens, guide()?)?,
            drafter: (!options.no_drafting).then(|| Drafter::new(&tokens)),
            tokens,
        })
    }

    /// Up to `most` guesses at the next tokens.
    pub fn draft(&self, most: usize, least_chance: f32) -> Vec<u32> {
        let most = most.min(self.longest - self.tokens.len());
        self.drafter.as_ref().map(|drafter| drafter.draft(&self.tokens, most, least_chance)).unwrap_or_default()
    }

    /// Chooses the next token, given the logits after all so far and what it was guessed to be.
    pub fn advance(&mut self, logits: Logits<'_>, guess: Option<u32>, scratch: &mut Scratch) -> Result<Piece> {
        let (token, logprobs) = self.chooser.choose(logits, self.writer.in_answer(), scratch)?;
        self.tokens.push(token);
        self.drafter.iter_mut().for_each(|drafter| drafter.observe(&self.tokens));
        self.usage.generated_tokens += 1;
        self.usage.accepted_tokens += usize::from(guess == Some(token));
        self.usage.total_time = self.started.elapsed();
        if self.usage.generated_tokens == 1 {
            self.usage.time_to_first_token = self.usage.total_time;
        }
        let limits = [
            (self.chooser.is_complete(), FinishReason::End),
            (self.usage.generated_tokens == self.max_tokens, FinishReason::Length),
            (self.tokens.len() > self.longest, FinishReason::Context),
        ];
        let limit = limits.into_iter().find_map(|(is_reached, reason)| is_reached.then_some(reason));
        let mut piece = Piece { token, logprobs, ..Piece::default() };
        piece.finish = self.writer.write(&mut piece, limit)?.map(|reason| Finish { reason, usage: self.usage });
        Ok(piece)
    }
}

/// A parser that has seen the end of the prompt, so that the answer keeps a first space and completes a cut character.
fn continuation_parser(model: &Model, prompt: &[u32]) -> Result<Option<ReplyParser>> {
    const SEEN_TOKENS: usize = 8;
    let Ok(tokenizer) = model.tokenizer() else { return Ok(None) };
    let mut parser = tokenizer.plain_reply();
    for &token in &prompt[prompt.len().saturating_sub(SEEN_TOKENS)..] {
        parser.push(token)?;
    }
    Ok(Some(parser))
}
