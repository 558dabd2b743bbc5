package tenon_test

import (
	"bytes"
	"encoding/json"
	"io"
	"iter"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"tenon"
)

var endless = &tenon.RequestOptions{IgnoreEndTokens: true}

func answer(pieces iter.Seq2[tenon.Piece, error]) (message tenon.Message, last tenon.Piece) {
	for piece, err := range pieces {
		last = must(piece, err)
		message.Add(piece)
	}
	return message, last
}

func TestRequestOptionsShapeTheAnswer(t *testing.T) {
	generator := must(model.NewGenerator(nil))
	defer generator.Close()
	counting, five := tenon.Text("1, 2, 3, 4,"), must(model.Tokenize("5", nil))[0]
	for _, test := range []struct {
		options tenon.RequestOptions
		want    string
	}{
		{tenon.RequestOptions{}, " 5, 6, length"},
		{tenon.RequestOptions{StopStrings: []string{"never", "6"}}, " 5,  stop"},
		{tenon.RequestOptions{StopTokens: must(model.Tokenize(",", nil)), LogitBias: map[tenon.Token]float32{five: float32(math.Inf(-1))}}, " 6 stop"},
		{tenon.RequestOptions{Regex: " 9"}, " 9 end"},
		{tenon.RequestOptions{Grammar: `start: " 8"`}, " 8 end"},
		{tenon.RequestOptions{JSONSchema: `{"const": 7}`}, "7 end"},
	} {
		test.options.Greedy, test.options.MaxTokens = true, 6
		message, last := answer(generator.Stream(t.Context(), counting, &test.options))
		want(t, message.Content+" "+last.Finish.String(), test.want)
	}

	_, last := answer(generator.Stream(t.Context(), counting, &tenon.RequestOptions{Greedy: true, MaxTokens: 1, TopLogprobs: 3}))
	want(t, len(last.TopLogprobs), 3)
	want(t, last.TopLogprobs[0], tenon.Logprob{Token: last.Token, Logprob: last.Logprob})
	want(t, last.Usage.PromptTokens, len(must(model.Tokenize(string(counting), nil))))
	want(t, last.Usage.GeneratedTokens == 1 && last.Usage.CachedTokens > 0 && last.Usage.TotalTime > 0, true)
	want(t, must(generator.Counters()).FinishedRequests, 7)
}

func TestEveryFormOfAChatGetsTheSameAnswer(t *testing.T) {
	const question = "What is the capital of France?"
	generator, conversation := must(model.NewGenerator(nil)), must(tenon.NewConversation())
	defer closeAll(generator, conversation)
	check(conversation.Append("user", question))
	chat := tenon.Chat{Messages: []tenon.Message{{Role: "user", Content: question}}}
	encoded := must(chat.JSON())
	for _, prompt := range []tenon.Prompt{chat, encoded, conversation, tenon.Tokens(must(model.TokenizeChat(encoded)))} {
		message, _ := answer(generator.Stream(t.Context(), prompt, &tenon.RequestOptions{Greedy: true, Regex: "Rome|Paris"}))
		want(t, message.Content, "Paris")
	}
	for _, prompt := range []tenon.Prompt{nil, tenon.ChatJSON("[{"), tenon.Chat{Tools: []any{func() {}}}} {
		var failures []error
		for _, err := range generator.Stream(t.Context(), prompt, nil) {
			failures = append(failures, err)
		}
		want(t, len(failures), 1)
		wantError(t, failures[0], tenon.ErrInvalidArgument, "")
	}
}

func TestToolCallsAndReasoningComeBackParsedAndGoBackIn(t *testing.T) {
	folder := t.TempDir()
	for _, name := range []string{"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"} {
		check(os.Symlink(must(filepath.Abs(filepath.Join(smollm, name))), filepath.Join(folder, name)))
	}
	const template = `{{ tools[0].function.name }}:{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}` +
		`<think>{{ m.reasoning_content }}</think><tool_call>{{ c.function.name }} {{ c.function.arguments.city }}</tool_call>` +
		`{% endfor %}{% endfor %}{% if think %}<think>{% endif %}`
	check(os.WriteFile(filepath.Join(folder, "chat_template.jinja"), []byte(template), 0o600))
	withTools := must(engine.Load(t.Context(), folder, nil))
	generator := must(withTools.NewGenerator(nil))
	defer closeAll(withTools, generator)

	chat := tenon.Chat{
		Messages: []tenon.Message{{Role: "user", Content: "Rain?"}},
		Tools:    []any{json.RawMessage(`{"type": "function", "function": {"name": "weather"}}`)},
	}
	forced := &tenon.RequestOptions{Regex: `<tool_call>\{"name": "weather", "arguments": \{"city": "Oslo"\}\}</tool_call>`}
	message, last := answer(generator.Stream(t.Context(), chat, forced))
	want(t, last.Finish, tenon.FinishToolCalls)
	chat.Variables = map[string]any{"think": true}
	thought, _ := answer(generator.Stream(t.Context(), chat, &tenon.RequestOptions{MaxTokens: 4, IgnoreEndTokens: true}))
	want(t, thought.Content == "" && thought.Reasoning != "", true)

	message.Reasoning = "Hm"
	chat.Messages, chat.Variables = append(chat.Messages, message), nil
	want(t, must(withTools.RenderChat(must(chat.JSON()))), "weather:Rain?<think>Hm</think><tool_call>weather Oslo</tool_call>")
}

func TestSeededRequestsAreTheSameAloneAndInACrowd(t *testing.T) {
	generator := must(tiny.NewGenerator(nil))
	defer generator.Close()
	run := func(index int) (generated []tenon.Token) {
		options := &tenon.RequestOptions{MaxTokens: 12, Temperature: 1, Seed: uint64(index + 1), IgnoreEndTokens: true}
		for piece, err := range generator.Stream(t.Context(), tenon.Tokens(tokens), options) {
			generated = append(generated, must(piece, err).Token)
		}
		return generated
	}
	var crowd [24][]tenon.Token
	inParallel(len(crowd), func(index int) { crowd[index] = run(index) })
	for index := range crowd {
		wantSame(t, crowd[index], run(index))
	}
}

func TestSteppingPollingAndTheEndsOfARequest(t *testing.T) {
	generator := must(tiny.NewGenerator(&tenon.GeneratorOptions{ContextTokens: 32, MaxRunning: 1, MaxQueued: 1}))
	start := func() (*tenon.Request, error) { return generator.Start(t.Context(), tenon.Tokens(tokens), endless) }
	first, second := must(start()), must(start())
	defer closeAll(generator, first, second)
	wantError(t, errorOf(start()), tenon.ErrBusy, "queue")
	want(t, [2]int{int(second.ID()), generator.ContextTokens()}, [2]int{2, 32})
	for _, step := range []struct {
		budget  int
		isReady bool
	}{{len(tokens) - 1, false}, {1, true}} {
		want(t, must(generator.Step(step.budget)), step.budget)
		_, ok, err := first.Poll()
		want(t, must(ok, err), step.isReady)
	}
	first.Cancel()
	wantError(t, errorOf(first.Next()), tenon.ErrCancelled, "")

	for range second.Pieces() {
		break
	}
	_, last := answer(second.Pieces())
	want(t, last.Finish, tenon.FinishContext)
	want(t, errorOf(second.Next()), io.EOF)

	for range generator.Stream(t.Context(), tenon.Tokens(tokens), endless) {
		break
	}
	want(t, must(generator.Step(1)), 0)
}

func TestTheLoggerOutlivesTheGeneratorsHandle(t *testing.T) {
	var lines bytes.Buffer
	generator := must(tiny.NewGenerator(&tenon.GeneratorOptions{Logger: slog.New(slog.NewTextHandler(&lines, nil))}))
	request := must(generator.Start(t.Context(), tenon.Tokens(tokens), &tenon.RequestOptions{MaxTokens: 2}))
	defer request.Close()
	generator.Close()
	runtime.GC()
	answer(request.Pieces())
	want(t, strings.Contains(lines.String(), `level=INFO msg="request 1 ends`), true)
}
