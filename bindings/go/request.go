package tenon

// #include <tenon.h>
import "C"

import (
	"context"
	"io"
	"iter"
	"maps"
	"math"
	"slices"
)

// RequestOptions are the options of a request. From Temperature to RepetitionPenalty, zero means what the model's
// generation_config.json says.
type RequestOptions struct {
	MaxTokens int    // Zero means until the context is full.
	Seed      uint64 // The same seed gives the same answer. Zero asks the system for one.

	Greedy            bool // Always take the most likely token.
	Temperature       float32
	TopK              int     // -1 keeps all.
	TopP              float32 // 1 keeps all.
	MinP              float32 // -1 keeps all.
	RepetitionPenalty float32 // 1 is none.
	PresencePenalty   float32
	FrequencyPenalty  float32
	LogitBias         map[Token]float32 // Minus infinity rules a token out.

	// The answer ends before the first of these.
	StopStrings []string
	StopTokens  []Token
	// IgnoreEndTokens goes on past the model's end tokens, unless there is a constraint.
	IgnoreEndTokens bool

	// At most one of these constrains the answer. Grammar is in llguidance's dialect of Lark.
	JSONSchema, Regex, Grammar string

	Logprobs    bool // Give each piece its token's log-probability.
	TopLogprobs int  // And those of this many of the likeliest tokens: at most 64.
	NoDrafting  bool // Never guess tokens ahead. The answer is the same either way.
}

func (o *RequestOptions) raw(a *arguments) C.tenon_request_options {
	o = orDefault(o)
	var biases []C.tenon_logit_bias
	// Ranks compare their options, order included.
	for _, token := range slices.Sorted(maps.Keys(o.LogitBias)) {
		biases = append(biases, C.tenon_logit_bias{token: C.int32_t(token), bias: C.float(o.LogitBias[token])})
	}
	var stops []*C.char
	for _, stop := range o.StopStrings {
		stops = append(stops, a.string("a stop string", stop))
	}
	a.require(math.MinInt32 <= o.TopK && o.TopK <= math.MaxInt32, "TopK is %d, which is out of range", o.TopK)
	return C.tenon_request_options{
		size:       C.sizeof_tenon_request_options,
		max_tokens: a.size("MaxTokens", o.MaxTokens),
		seed:       C.uint64_t(o.Seed),
		flags: flag(o.Greedy, C.TENON_REQUEST_GREEDY) |
			flag(o.Logprobs, C.TENON_REQUEST_LOGPROBS) |
			flag(o.IgnoreEndTokens, C.TENON_REQUEST_IGNORE_END_TOKENS) |
			flag(o.NoDrafting, C.TENON_REQUEST_NO_DRAFTING),
		temperature:        C.float(o.Temperature),
		top_k:              C.int32_t(o.TopK),
		top_p:              C.float(o.TopP),
		min_p:              C.float(o.MinP),
		repetition_penalty: C.float(o.RepetitionPenalty),
		presence_penalty:   C.float(o.PresencePenalty),
		frequency_penalty:  C.float(o.FrequencyPenalty),
		top_logprobs:       a.size("TopLogprobs", o.TopLogprobs),
		logit_bias:         pin[C.tenon_logit_bias](a, biases),
		logit_bias_count:   count(biases),
		stop_strings:       pin[*C.char](a, stops),
		stop_string_count:  count(stops),
		stop_tokens:        pin[C.int32_t](a, o.StopTokens),
		stop_token_count:   count(o.StopTokens),
		json_schema:        a.stringOrNil("JSONSchema", o.JSONSchema),
		regex:              a.stringOrNil("Regex", o.Regex),
		grammar:            a.stringOrNil("Grammar", o.Grammar),
	}
}

// A Request is one answer in progress.
type Request struct {
	h   *handle[*C.tenon_request]
	ctx context.Context
}

// Start checks a request and queues it, without running the model. ctx cancels it for as long as it lasts, which
// [Request.Next] then reports.
func (g *Generator) Start(ctx context.Context, prompt Prompt, options *RequestOptions) (*Request, error) {
	var a arguments
	defer a.Unpin()
	a.require(prompt != nil, "the prompt is nil")
	raw := options.raw(&a)
	if a.err != nil {
		return nil, a.err
	}
	var stopWatching func() bool
	free := func(p *C.tenon_request) {
		stopWatching()
		C.tenon_request_free(p)
	}
	h, err := derive(g.h, free, func(p *C.tenon_generator, out **C.tenon_request) error {
		return prompt.start(starting{p, &raw, out})
	})
	if err != nil {
		return nil, err
	}
	stopWatching = h.whenDone(ctx, func(p *C.tenon_request) { C.tenon_request_cancel(p) })
	return &Request{h, ctx}, nil
}

// Stream starts a request when the loop begins, gives its pieces, and closes it when the loop ends.
// An error is the last thing that it gives.
func (g *Generator) Stream(ctx context.Context, prompt Prompt, options *RequestOptions) iter.Seq2[Piece, error] {
	return func(yield func(Piece, error) bool) {
		request, err := g.Start(ctx, prompt, options)
		if err != nil {
			yield(Piece{}, err)
			return
		}
		defer request.Close()
		request.Pieces()(yield)
	}
}

// Pieces gives the rest of the answer. An error is the last thing that it gives. Leaving the loop cancels nothing.
func (r *Request) Pieces() iter.Seq2[Piece, error] {
	return func(yield func(Piece, error) bool) {
		for {
			piece, err := r.Next()
			if err == io.EOF || !yield(piece, err) || err != nil {
				return
			}
		}
	}
}

// Next returns the next piece, for which it works or waits, and [io.EOF] after the last. A request that fails gives
// its earlier pieces first, and from then on its error.
func (r *Request) Next() (Piece, error) {
	piece, ok, err := r.take(func(p *C.tenon_request, out **C.tenon_piece) *C.tenon_error { return C.tenon_request_pull(p, out) })
	if err == nil && !ok {
		err = io.EOF
	}
	return piece, err
}

// Poll returns the next piece if one is ready. It neither works nor waits.
func (r *Request) Poll() (piece Piece, ok bool, err error) {
	return r.take(func(p *C.tenon_request, out **C.tenon_piece) *C.tenon_error { return C.tenon_request_poll(p, out) })
}

func (r *Request) take(next func(*C.tenon_request, **C.tenon_piece) *C.tenon_error) (Piece, bool, error) {
	var raw *C.tenon_piece
	err := r.h.use(func(p *C.tenon_request) error {
		// The watcher's goroutine may not have run yet.
		if r.ctx.Err() != nil {
			C.tenon_request_cancel(p)
		}
		return withCause(r.ctx, check(next(p, &raw)))
	})
	if raw == nil {
		return Piece{}, false, err
	}
	defer C.tenon_piece_free(raw)
	return copyPiece(raw), true, nil
}

// Cancel makes the request fail with [ErrCancelled] before the next step, unless it finishes first.
func (r *Request) Cancel() {
	peek(r.h, func(p *C.tenon_request) any {
		C.tenon_request_cancel(p)
		return nil
	})
}

// ID returns the number by which the log knows the request.
func (r *Request) ID() uint64 {
	return peek(r.h, func(p *C.tenon_request) uint64 { return uint64(C.tenon_request_id(p)) })
}

// Close cancels the request if it is unfinished, and frees it.
func (r *Request) Close() error {
	r.Cancel()
	return r.h.close()
}
