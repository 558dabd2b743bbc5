package tenon_test

// What a Go host needs of a guest: goroutines that change threads, its own signals, and a collector that may run
// at any moment.

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"runtime/pprof"
	"syscall"
	"testing"
	"unsafe"
	"weak"

	"tenon"
)

func TestEachGoroutineGetsItsOwnError(t *testing.T) {
	sequence := prefilled(tiny, tokens)
	defer sequence.Close()
	inParallel(64, func(index int) {
		for range 10 {
			err := sequence.Decode(tenon.Token(1000 + index))
			runtime.Gosched()
			wantError(t, err, tenon.ErrInvalidArgument, fmt.Sprint(1000+index))
		}
	})
}

func TestEveryCallMayRunOnAThreadOfItsOwn(t *testing.T) {
	var (
		own      *tenon.Engine
		loaded   *tenon.Model
		sequence *tenon.Sequence
	)
	for _, step := range []func(){
		func() { own = must(tenon.NewEngine(nil)) },
		func() { loaded = must(own.Load(t.Context(), fixture("llama32"), nil)) },
		func() { sequence = prefilled(loaded, tokens[:4]) },
		func() { closeAll(own, loaded) },
		func() { check(sequence.Decode(tokens[4])) },
		func() { wantSame(t, must(sequence.Logits(nil)), logitsAfter(tiny, tokens)) },
		func() { closeAll(sequence) },
	} {
		// A goroutine that ends while it is locked takes its thread with it.
		inParallel(1, func(int) { runtime.LockOSThread(); step() })
	}
}

// A kernelAction is the kernel's struct sigaction: the handler, its flags, its restorer and its mask.
type kernelAction [4]uintptr

var handlersAtStart [32]kernelAction

func signalHandlers() (all [32]kernelAction) {
	for number := 1; number < len(all); number++ {
		const maskBytes = 8
		_, _, failure := syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(number), 0, uintptr(unsafe.Pointer(&all[number])), maskBytes, 0, 0)
		if failure != 0 {
			panic(failure)
		}
	}
	return all
}

func TestSignalsStayTheHosts(t *testing.T) {
	interrupts := make(chan os.Signal, 1)
	signal.Notify(interrupts, os.Interrupt)
	defer signal.Stop(interrupts)
	interrupted := staged(func(tenon.Rows, int) error { return syscall.Kill(os.Getpid(), syscall.SIGINT) })
	defer interrupted.Close()
	wantSame(t, logitsAfter(interrupted, tokens), logitsAfter(tiny, tokens))
	want(t, <-interrupts, os.Interrupt)
	now := signalHandlers()
	// A shell starts a background job with SIGINT ignored, which Notify has just changed.
	now[syscall.SIGINT] = handlersAtStart[syscall.SIGINT]
	want(t, now, handlersAtStart)
}

func TestRunsUnderTheCPUProfiler(t *testing.T) {
	prompt := make([]tenon.Token, 64)
	plain := logitsAfter(model, prompt)
	var profile bytes.Buffer
	check(pprof.StartCPUProfile(&profile))
	profiled := logitsAfter(model, prompt)
	pprof.StopCPUProfile()
	wantSame(t, profiled, plain)
	want(t, profile.Len() > 0, true)
}

func TestClosedHandlesFailCleanly(t *testing.T) {
	ctx := t.Context()
	own := must(tenon.NewEngine(nil))
	loaded := must(own.Load(ctx, fixture("llama32"), nil))
	sequence, flow, generator := prefilled(loaded, tokens), must(loaded.NewFlow(nil)), must(loaded.NewGenerator(nil))
	outputs, request := must(sequence.Forward(ctx, tenon.Input{Tokens: tokens})), must(generator.Start(ctx, tenon.Tokens(tokens), nil))
	sampler, conversation, detokenizer := must(tenon.NewSampler(nil)), must(tenon.NewConversation()), must(model.NewDetokenizer())
	inParallel(4, func(int) {
		closeAll(own, loaded, sequence, flow, generator, outputs, request, sampler, conversation, detokenizer, new(tenon.Request))
	})

	open := prefilled(tiny, tokens)
	defer open.Close()
	for _, err := range []error{
		errorOf(own.Load(ctx, fixture("llama32"), nil)),
		errorOf(loaded.NewSequence(nil)),
		errorOf(sequence.Logits(nil)),
		errorOf(sequence.Save()),
		errorOf(sequence.Forward(ctx, tenon.Input{Tokens: tokens})),
		tenon.DecodeBatch([]*tenon.Sequence{open, sequence}, tokens[:2]),
		flow.Call(0, "late", func(tenon.Rows, int) error { return nil }),
		errorOf(generator.Start(ctx, tenon.Tokens(tokens), nil)),
		errorOf(must(tiny.NewGenerator(nil)).Start(ctx, conversation, nil)),
		errorOf(request.Next()),
		errorOf(sampler.Sample(open)),
		errorOf(detokenizer.Push(1)),
		new(tenon.Sequence).Decode(1),
	} {
		want(t, err, tenon.ErrClosed)
	}
	want(t, loaded.VocabSize()+sequence.Len()+outputs.Rows().Len(), 0)
	want(t, open.Len(), len(tokens))
}

// pausing gives a model whose steps wait inside the library, and a way to see whether the library still has it.
func pausing() (paused *tenon.Model, inside, resume chan struct{}, isFreed func() bool) {
	inside, resume = make(chan struct{}), make(chan struct{})
	held := &[2]chan struct{}{inside, resume}
	watcher := weak.Make(held)
	paused = staged(func(tenon.Rows, int) error {
		held[0] <- struct{}{}
		<-held[1]
		return nil
	})
	return paused, inside, resume, func() bool { return watcher.Value() == nil }
}

func TestAHandleOutlastsTheCallThatIsUsingIt(t *testing.T) {
	for _, isClosed := range []bool{true, false} {
		paused, inside, resume, isFreed := pausing()
		sequence, result := must(paused.NewSequence(nil)), make(chan error)
		paused.Close()
		go func(sequence *tenon.Sequence) { result <- sequence.Decode(1) }(sequence)
		<-inside
		if isClosed {
			check(sequence.Close())
			want(t, sequence.Decode(1), tenon.ErrClosed)
		}
		for range 3 {
			runtime.GC()
		}
		want(t, isFreed(), false)
		close(resume)
		want(t, <-result, nil)
		collectUntil(isFreed)
	}
}

func TestClosingARequestEndsItsPull(t *testing.T) {
	paused, inside, resume, _ := pausing()
	generator := must(paused.NewGenerator(nil))
	defer closeAll(paused, generator)
	request, result := must(generator.Start(t.Context(), tenon.Tokens(tokens), endless)), make(chan error)
	go func() { result <- errorOf(request.Next()) }()
	<-inside
	check(request.Close())
	close(resume)
	wantError(t, <-result, tenon.ErrCancelled, "")
}

func TestTheCollectorCancelsADroppedRequestWhoseContextLivesOn(t *testing.T) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	generator := must(tiny.NewGenerator(nil))
	defer generator.Close()
	must(generator.Start(ctx, tenon.Tokens(tokens), endless))
	collectUntil(func() bool { return must(generator.Counters()).QueuedRequests == 0 })
	want(t, must(generator.Step(1)), 0)
}
