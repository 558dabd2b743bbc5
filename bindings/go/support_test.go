package tenon_test

import (
	"context"
	"errors"
	"io"
	"log"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"tenon"
)

var (
	engine *tenon.Engine
	// model is SmolLM2-135M-Instruct, and tiny a Llama of 3 layers with random weights and no tokenizer.
	model, tiny *tenon.Model
	tokens      = []tenon.Token{3, 1, 4, 1, 5}
	smollm      = os.Getenv("TENON_SMOLLM")
)

const tinyWidth = 96

func TestMain(m *testing.M) {
	if smollm == "" || os.Getenv("TENON_FIXTURES") == "" {
		log.Fatal("set TENON_SMOLLM to the folder of SmolLM2-135M-Instruct, and TENON_FIXTURES to tests/fixtures")
	}
	handlersAtStart = signalHandlers()
	engine = must(tenon.NewEngine(nil))
	model = must(engine.Load(context.Background(), smollm, nil))
	tiny = must(engine.Load(context.Background(), fixture("llama32"), nil))
	m.Run()
}

func fixture(name string) string { return filepath.Join(os.Getenv("TENON_FIXTURES"), name) }

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func errorOf[T any](_ T, err error) error { return err }

func wantError(t *testing.T, err, kind error, cause string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v, want %v that names %q", err, kind, cause)
	}
}

func want[T comparable](t *testing.T, got, wanted T) {
	t.Helper()
	if got != wanted {
		t.Errorf("got %v, want %v", got, wanted)
	}
}

func wantSame[T comparable](t *testing.T, got, wanted []T) {
	t.Helper()
	if len(got) == 0 || !slices.Equal(got, wanted) {
		t.Errorf("got %v, want %v", got, wanted)
	}
}

func prefilled(model *tenon.Model, tokens []tenon.Token) *tenon.Sequence {
	sequence := must(model.NewSequence(&tenon.SequenceOptions{MaxTokens: 64}))
	check(sequence.Prefill(context.Background(), tokens))
	return sequence
}

func logitsAfter(model *tenon.Model, tokens []tenon.Token) []float32 {
	sequence := prefilled(model, tokens)
	defer sequence.Close()
	return must(sequence.Logits(nil))
}

func built(options *tenon.FlowOptions, edit func(*tenon.Flow) error) *tenon.Model {
	flow := must(tiny.NewFlow(options))
	defer flow.Close()
	check(edit(flow))
	return must(flow.Build())
}

func staged(stage tenon.Stage) *tenon.Model {
	return built(nil, func(flow *tenon.Flow) error { return flow.Call(1, "mine", stage) })
}

func closeAll(handles ...io.Closer) {
	for _, handle := range handles {
		check(handle.Close())
	}
}

func inParallel(goroutines int, work func(index int)) {
	var all sync.WaitGroup
	for index := range goroutines {
		all.Add(1)
		go func() {
			defer all.Done()
			work(index)
		}()
	}
	all.Wait()
}

// collectUntil runs the garbage collector until the condition holds. If it never does, go test's timeout ends it.
func collectUntil(condition func() bool) {
	for !condition() {
		runtime.GC()
		time.Sleep(time.Millisecond)
	}
}
