package tenon_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"tenon"
)

// The examples run on SmolLM2-135M-Instruct. must and check panic on an error.

func ExampleGenerator_Stream() {
	generator := must(model.NewGenerator(nil))
	defer generator.Close()
	chat := tenon.Chat{Messages: []tenon.Message{{Role: "user", Content: "What is the capital of France?"}}}
	for piece, err := range generator.Stream(context.Background(), chat, &tenon.RequestOptions{StopStrings: []string{"."}}) {
		check(err)
		fmt.Print(piece.Text)
	}
	// Output: The capital of France is Paris
}

func ExampleSequence() {
	sequence, greedy := must(model.NewSequence(nil)), must(tenon.NewSampler(nil))
	defer sequence.Close()
	defer greedy.Close()
	check(sequence.Prefill(context.Background(), must(model.Tokenize("1, 2, 3, 4,", nil))))
	for range 5 {
		check(sequence.Decode(must(greedy.Sample(sequence))))
	}
	fmt.Println(must(model.Detokenize(must(sequence.Tokens()))))
	// Output: 1, 2, 3, 4, 5, 6
}

func ExampleSequence_WriteTo() {
	sequence := must(model.NewSequence(nil))
	defer sequence.Close()
	check(sequence.Prefill(context.Background(), must(model.Tokenize("Once upon a time", nil))))
	var state bytes.Buffer
	must(sequence.WriteTo(&state))

	restored := must(model.RestoreFrom(&state, nil))
	defer restored.Close()
	fmt.Println(must(model.Detokenize(must(restored.Tokens()))))
	// Output: Once upon a time
}

func ExampleFlow_Call() {
	flow := must(model.NewFlow(nil))
	defer flow.Close()
	check(flow.Call(15, "watch", func(rows tenon.Rows, position int) error {
		fmt.Println(rows.Len(), "rows of", rows.Width, "from", position)
		return nil
	}))
	watched := must(flow.Build())
	defer watched.Close()

	sequence := must(watched.NewSequence(nil))
	defer sequence.Close()
	check(sequence.Prefill(context.Background(), must(model.Tokenize("Once upon a time", nil))))
	// Output: 4 rows of 576 from 0
}

func ExampleCode() {
	sequence := must(model.NewSequence(&tenon.SequenceOptions{MaxTokens: 2}))
	defer sequence.Close()
	err := sequence.Prefill(context.Background(), []tenon.Token{1, 2, 3})
	fmt.Println(errors.Is(err, tenon.ErrContextFull), sequence.Len())
	// Output: true 0
}
