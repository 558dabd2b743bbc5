package tenon

// #include <tenon.h>
import "C"

import (
	"context"
	"errors"
	"fmt"
)

// cancellable runs work with a flag that is raised when ctx is done. It does so even then: other ranks may be waiting.
func cancellable(ctx context.Context, work func(*C.tenon_cancel) error) error {
	cancel := resource[*C.tenon_cancel]{free: func(p *C.tenon_cancel) { C.tenon_cancel_free(p) }}
	var pointer *C.tenon_cancel
	if err := check(C.tenon_cancel_create(&pointer)); err != nil {
		return err
	}
	cancel.pointer = pointer
	defer cancel.close()
	defer cancel.whenDone(ctx, func(p *C.tenon_cancel) { C.tenon_cancel_raise(p) })()
	return withCause(ctx, work(pointer))
}

// whenDone calls raise once ctx is done, unless the resource is closed by then.
func (r *resource[P]) whenDone(ctx context.Context, raise func(P)) (stop func() bool) {
	raiseIfOpen := func() {
		if r.acquire() {
			raise(r.pointer)
			r.release()
		}
	}
	if ctx.Err() != nil {
		raiseIfOpen()
	}
	return context.AfterFunc(ctx, raiseIfOpen)
}

// withCause lets errors.Is find the context's error and its cause in a cancellation.
func withCause(ctx context.Context, err error) error {
	if failure, ok := err.(*Error); ok && failure.Code == ErrCancelled && ctx.Err() != nil {
		if failure.Cause = context.Cause(ctx); !errors.Is(failure.Cause, ctx.Err()) {
			failure.Cause = fmt.Errorf("%w: %w", ctx.Err(), failure.Cause)
		}
	}
	return err
}
