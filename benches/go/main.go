// Times generation through the Go module against the bare decode loop, and prints a table.
//
//	go run . MODEL_FOLDER stored|q8|q4 ROUNDS
//
// The two sides take turns at each token, so that a change in the machine's speed hits both alike.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"slices"
	"strconv"
	"time"

	"tenon"
)

const (
	answerTokens = 48
	schema       = `{"type": "array", "minItems": 20, "items": {"type": "object", "required": ["name", "summary"],
		"additionalProperties": false, "properties": {"name": {"type": "string"}, "summary": {"type": "string"}}}}`
)

var chat = tenon.ChatJSON(`[{"role": "user", "content": "List twenty scientists as JSON, with a summary of each."}]`)

func main() {
	flag.Parse()
	formats := map[string]tenon.Weights{"stored": tenon.WeightsStored, "q8": tenon.WeightsQ8, "q4": tenon.WeightsQ4}
	weights, isKnown := formats[flag.Arg(1)]
	rounds, _ := strconv.Atoi(flag.Arg(2))
	if !isKnown || rounds < 1 {
		log.Fatal("usage: bench MODEL_FOLDER stored|q8|q4 ROUNDS")
	}
	// As in a server, the context can be cancelled.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	model := must(must(tenon.NewEngine(nil)).Load(ctx, flag.Arg(0), &tenon.ModelOptions{Weights: weights}))

	sampled := tenon.RequestOptions{Temperature: 0.8, TopK: -1, TopP: 0.9}
	constrained := sampled
	constrained.JSONSchema = schema
	fmt.Println("| Work | Bare loop, ms a token | Go | Speed |\n|---|---|---|---|")
	compare(ctx, "greedy", model, tenon.RequestOptions{Greedy: true}, rounds)
	compare(ctx, "temperature, top-p", model, sampled, rounds)
	compare(ctx, "schema", model, constrained, rounds)
}

func compare(ctx context.Context, name string, model *tenon.Model, options tenon.RequestOptions, rounds int) {
	generator, prompt := must(model.NewGenerator(nil)), must(model.NewSequence(nil))
	defer generator.Close()
	defer prompt.Close()
	check(prompt.Prefill(ctx, must(model.TokenizeChat(chat))))
	logits := make([]float32, model.VocabSize())
	var bareTimes, ourTimes, ratios []float64
	options.MaxTokens, options.NoDrafting, options.IgnoreEndTokens = answerTokens, true, true
	for range rounds {
		options.Seed++
		sequence, request := must(prompt.Fork(nil)), must(generator.Start(ctx, chat, &options))
		previous := must(request.Next()).Token
		var bare, ours time.Duration
		var answer tenon.Message
		asked := time.Now()
		for piece, err := range request.Pieces() {
			answer.Add(must(piece, err))
			answered := time.Now()
			ours += answered.Sub(asked)
			check(sequence.Decode(previous))
			must(sequence.Logits(logits))
			previous, asked = piece.Token, time.Now()
			bare += asked.Sub(answered)
		}
		steps := float64(sequence.Len() - prompt.Len())
		bareTimes, ourTimes = append(bareTimes, 1e3*bare.Seconds()/steps), append(ourTimes, 1e3*ours.Seconds()/steps)
		ratios = append(ratios, bare.Seconds()/ours.Seconds())
		sequence.Close()
		request.Close()
	}
	fmt.Printf("| %s | %.3f | %.3f | %.3fx |\n", name, median(bareTimes), median(ourTimes), median(ratios))
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
