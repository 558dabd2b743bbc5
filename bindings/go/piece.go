package tenon

// #include <tenon.h>
import "C"

import (
	"fmt"
	"time"
)

// A Piece is one generated token, and whatever it completes. That may be nothing, as while a character is unfinished.
type Piece struct {
	Token Token
	// Text is more of the answer, and always valid UTF-8.
	Text string
	// Only chats tell Reasoning and ToolCalls apart from the text.
	Reasoning string
	ToolCalls []ToolCall
	// Logprob and TopLogprobs are set if the request asked for them.
	Logprob     float32
	TopLogprobs []Logprob
	// Finish and Usage are set in the last piece alone.
	Finish Finish
	Usage  *Usage
}

// A Logprob is a token that might have come, with the natural logarithm of the model's own probability.
type Logprob struct {
	Token   Token
	Logprob float32
}

// Usage is what a request took.
type Usage struct {
	PromptTokens, CachedTokens, GeneratedTokens int
	// DraftedTokens were guessed and checked, and AcceptedTokens were right.
	DraftedTokens, AcceptedTokens int
	TimeToFirstToken, TotalTime   time.Duration
}

// Finish says why an answer ended.
type Finish uint32

const (
	FinishNone      Finish = C.TENON_FINISH_NONE       // More pieces follow.
	FinishEnd       Finish = C.TENON_FINISH_END        // The turn ended, or the constraint allows nothing more.
	FinishToolCalls Finish = C.TENON_FINISH_TOOL_CALLS // A turn with tool calls ended.
	FinishStop      Finish = C.TENON_FINISH_STOP       // A stop string or stop token came.
	FinishLength    Finish = C.TENON_FINISH_LENGTH     // It has MaxTokens.
	FinishContext   Finish = C.TENON_FINISH_CONTEXT    // The context is full.
)

var finishNames = [...]string{
	FinishNone: "none", FinishEnd: "end", FinishToolCalls: "tool_calls",
	FinishStop: "stop", FinishLength: "length", FinishContext: "context",
}

func (f Finish) String() string {
	if int(f) < len(finishNames) {
		return finishNames[f]
	}
	return fmt.Sprintf("Finish(%d)", uint32(f))
}

func copyPiece(raw *C.tenon_piece) Piece {
	piece := Piece{
		Token:     Token(raw.token),
		Text:      string(view[byte](raw.text, raw.text_length)),
		Reasoning: string(view[byte](raw.reasoning, raw.reasoning_length)),
		Logprob:   float32(raw.logprob),
		Finish:    Finish(raw.finish),
	}
	for _, call := range view[C.tenon_tool_call](raw.tool_calls, raw.tool_call_count) {
		function := FunctionCall{C.GoString(call.name), []byte(C.GoString(call.arguments))}
		piece.ToolCalls = append(piece.ToolCalls, ToolCall{C.GoString(call.id), "function", function})
	}
	for _, top := range view[C.tenon_logprob](raw.top_logprobs, raw.top_logprob_count) {
		piece.TopLogprobs = append(piece.TopLogprobs, Logprob{Token(top.token), float32(top.logprob)})
	}
	if usage := raw.usage; usage != nil {
		piece.Usage = &Usage{
			PromptTokens:     int(usage.prompt_tokens),
			CachedTokens:     int(usage.cached_tokens),
			GeneratedTokens:  int(usage.generated_tokens),
			DraftedTokens:    int(usage.drafted_tokens),
			AcceptedTokens:   int(usage.accepted_tokens),
			TimeToFirstToken: duration(usage.first_token_seconds),
			TotalTime:        duration(usage.total_seconds),
		}
	}
	return piece
}
