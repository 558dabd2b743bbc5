package tenon

import (
	"runtime"
	"sync"
)

// A handle owns a pointer P of the library's. The garbage collector closes it once it is unreachable.
type handle[P any] struct{ *resource[P] }

// A resource is freed when it has been closed and no call is using it.
type resource[P any] struct {
	pointer P
	free    func(P)

	mutex     sync.Mutex
	calls     int
	isClosed  bool
	callbacks *callbacks
}

func newHandle[P any](pointer P, free func(P), kept *callbacks) *handle[P] {
	h := &handle[P]{&resource[P]{pointer: pointer, free: free, callbacks: kept}}
	runtime.AddCleanup(h, (*resource[P]).close, h.resource)
	return h
}

// acquire reports whether the pointer may be used until release.
func (r *resource[P]) acquire() bool {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if !r.isClosed {
		r.calls++
	}
	return !r.isClosed
}

func (r *resource[P]) release() {
	r.mutex.Lock()
	r.calls--
	isLast := r.isClosed && r.calls == 0
	r.mutex.Unlock()
	if isLast {
		r.free(r.pointer)
		runtime.KeepAlive(r.callbacks)
		r.callbacks = nil
	}
}

func (r *resource[P]) close() {
	if r.acquire() {
		r.mutex.Lock()
		r.isClosed = true
		r.mutex.Unlock()
		r.release()
	}
}

func (r *resource[P]) use(call func(P) error) error {
	if !r.acquire() {
		return ErrClosed
	}
	defer r.release()
	return call(r.pointer)
}

// use keeps the pointer valid during call. A nil handle, as in a zero struct, counts as closed.
func (h *handle[P]) use(call func(P) error) error {
	if h == nil {
		return ErrClosed
	}
	defer runtime.KeepAlive(h)
	return h.resource.use(call)
}

func (h *handle[P]) close() error {
	if h != nil {
		h.resource.close()
	}
	return nil
}

// get is use, for a call with a result.
func get[P, T any](h *handle[P], call func(P) (T, error)) (result T, err error) {
	err = h.use(func(pointer P) (err error) {
		result, err = call(pointer)
		return err
	})
	return result, err
}

// peek is get, for a call that cannot fail. It gives zero if the handle is closed.
func peek[P, T any](h *handle[P], call func(P) T) T {
	result, _ := get(h, func(pointer P) (T, error) { return call(pointer), nil })
	return result
}

// derive makes a handle from another, whose callbacks the library may then call through either.
func derive[Parent, P any](parent *handle[Parent], free func(P), create func(Parent, *P) error) (*handle[P], error) {
	return get(parent, func(from Parent) (*handle[P], error) {
		var pointer P
		if err := create(from, &pointer); err != nil {
			return nil, err
		}
		return newHandle(pointer, free, parent.callbacks), nil
	})
}

// useAll is use, for several handles at once.
func useAll[P any](handles []*handle[P], call func([]P) error) error {
	defer runtime.KeepAlive(handles)
	pointers := make([]P, len(handles))
	for index, h := range handles {
		if h == nil || !h.acquire() {
			return ErrClosed
		}
		defer h.release()
		pointers[index] = h.pointer
	}
	return call(pointers)
}
