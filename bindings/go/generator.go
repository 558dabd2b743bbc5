package tenon

// #include <tenon.h>
import "C"

import (
	"log/slog"
	"time"
)

// GeneratorOptions are the options of [Model.NewGenerator].
type GeneratorOptions struct {
	// ContextTokens bounds a request's prompt and answer together. Zero means the model's context, up to 8,192.
	ContextTokens int
	// MemoryBytes is the budget for caches. Zero means 2 GiB, or one whole context if that is more.
	MemoryBytes int
	// MaxRunning is the most requests in the batch. Zero means 16.
	MaxRunning int
	// MaxQueued is how many more may be unfinished before a start fails with [ErrBusy]. Zero means 256.
	MaxQueued int
	// StepTokens is the most tokens in a step, which bounds how long a new prompt delays the others.
	StepTokens int
	// NoPrefixReuse keeps nothing of past requests, and shares nothing between running ones.
	NoPrefixReuse bool
	// Logger is told of each request's start and end, with no text of prompts or answers. Nil means silence.
	Logger *slog.Logger
}

// A Generator answers any number of requests in shared passes over a model's weights. It has no goroutine of its own:
// whoever waits for a piece works for all.
type Generator struct{ h *handle[*C.tenon_generator] }

// NewGenerator makes a generator. It takes no memory for caches until requests need it.
func (m *Model) NewGenerator(options *GeneratorOptions) (*Generator, error) {
	options = orDefault(options)
	var generator *C.tenon_generator
	var kept *callbacks
	err := callOn(m.h, func(p *C.tenon_model, a *arguments) func() *C.tenon_error {
		raw := C.tenon_generator_options{
			size:           C.sizeof_tenon_generator_options,
			context_tokens: a.size("ContextTokens", options.ContextTokens),
			memory_bytes:   a.size("MemoryBytes", options.MemoryBytes),
			max_running:    a.uint32("MaxRunning", options.MaxRunning),
			max_queued:     a.uint32("MaxQueued", options.MaxQueued),
			step_tokens:    a.uint32("StepTokens", options.StepTokens),
			flags:          flag(options.NoPrefixReuse, C.TENON_GENERATOR_NO_PREFIX_REUSE),
		}
		if kept = m.h.callbacks; options.Logger != nil {
			kept = newCallbacks(options.Logger, kept)
			raw.log, raw.log_context = logFunction, kept.data
		}
		return func() *C.tenon_error { return C.tenon_generator_create(p, &raw, &generator) }
	})
	if err != nil {
		return nil, err
	}
	return &Generator{newHandle(generator, func(p *C.tenon_generator) { C.tenon_generator_free(p) }, kept)}, nil
}

// ContextTokens returns the most tokens of a request, prompt and answer together.
func (g *Generator) ContextTokens() int {
	return peek(g.h, func(p *C.tenon_generator) int { return int(C.tenon_generator_context_tokens(p)) })
}

// Step runs the model on at most budget tokens, and returns how many. Fewer mean that no request is unfinished.
// [Request.Poll] then gives the pieces.
func (g *Generator) Step(budget int) (int, error) {
	var spent C.size_t
	err := callOn(g.h, func(p *C.tenon_generator, a *arguments) func() *C.tenon_error {
		budget := a.size("the budget", budget)
		return func() *C.tenon_error { return C.tenon_generator_step(p, budget, &spent) }
	})
	return int(spent), err
}

// Counters are a generator's totals, and how it stood after its latest step.
type Counters struct {
	FinishedRequests, FailedRequests, RunningRequests, QueuedRequests uint64
	// AnsweredRequests have had a first token. The next four totals are over these.
	AnsweredRequests                      uint64
	CacheHits, PromptTokens, CachedTokens uint64
	TimeToFirstToken                      time.Duration

	GeneratedTokens, DraftedTokens, AcceptedTokens uint64
	Steps, Preemptions                             uint64
	MemoryBytes, MemoryBudget                      uint64
}

// Counters never waits for a step.
func (g *Generator) Counters() (Counters, error) {
	return get(g.h, func(p *C.tenon_generator) (Counters, error) {
		raw := C.tenon_counters{size: C.sizeof_tenon_counters}
		err := check(C.tenon_generator_counters(p, &raw))
		return Counters{
			FinishedRequests: uint64(raw.finished_requests),
			FailedRequests:   uint64(raw.failed_requests),
			RunningRequests:  uint64(raw.running_requests),
			QueuedRequests:   uint64(raw.queued_requests),
			AnsweredRequests: uint64(raw.answered_requests),
			CacheHits:        uint64(raw.cache_hits),
			PromptTokens:     uint64(raw.prompt_tokens),
			CachedTokens:     uint64(raw.cached_tokens),
			TimeToFirstToken: duration(raw.first_token_seconds),
			GeneratedTokens:  uint64(raw.generated_tokens),
			DraftedTokens:    uint64(raw.drafted_tokens),
			AcceptedTokens:   uint64(raw.accepted_tokens),
			Steps:            uint64(raw.steps),
			Preemptions:      uint64(raw.preemptions),
			MemoryBytes:      uint64(raw.memory_bytes),
			MemoryBudget:     uint64(raw.memory_budget),
		}, err
	})
}

func duration(seconds C.double) time.Duration {
	return time.Duration(float64(seconds) * float64(time.Second))
}

// Close gives up the handle. Its requests go on, and its caches go once they are closed too.
func (g *Generator) Close() error { return g.h.close() }
