package tenon

// #include <tenon.h>
import "C"

import (
	"cmp"
	"math"
	"runtime"
	"strings"
	"unsafe"
)

// arguments converts values for one C call. It pins what a struct may point to, and keeps the first error.
type arguments struct {
	runtime.Pinner
	err error
}

// call makes the C call that prepare returns, unless one of its arguments was refused.
func call(prepare func(*arguments) func() *C.tenon_error) error {
	var a arguments
	defer a.Unpin()
	run := prepare(&a)
	if a.err != nil {
		return a.err
	}
	return check(run())
}

// callOn is call, with a handle in use.
func callOn[P any](h *handle[P], prepare func(P, *arguments) func() *C.tenon_error) error {
	return h.use(func(p P) error {
		return call(func(a *arguments) func() *C.tenon_error { return prepare(p, a) })
	})
}

func (a *arguments) require(holds bool, format string, values ...any) {
	if !holds && a.err == nil {
		a.err = invalid(format, values...)
	}
}

func (a *arguments) size(name string, value int) C.size_t {
	a.require(value >= 0, "%s is %d; it cannot be negative", name, value)
	return C.size_t(value)
}

func (a *arguments) uint32(name string, value int) C.uint32_t {
	a.require(value >= 0 && uint64(value) <= math.MaxUint32, "%s is %d, which is out of range", name, value)
	return C.uint32_t(value)
}

// string gives text that ends in NUL.
func (a *arguments) string(name, value string) *C.char {
	a.require(!strings.Contains(value, "\x00"), "%s holds a NUL", name)
	return pin[C.char](a, append([]byte(value), 0))
}

func (a *arguments) stringOrNil(name, value string) *C.char {
	if value == "" {
		return nil
	}
	return a.string(name, value)
}

// pin is first, for a pointer that is stored in a struct or an array.
func pin[To, From any](a *arguments, values []From) *To {
	if len(values) > 0 {
		a.Pin(&values[0])
	}
	return first[To](values)
}

// first gives C the elements of a slice, which must be laid out as To is. It is nil if there are none.
func first[To, From any](values []From) *To {
	if len(values) == 0 {
		return nil
	}
	return (*To)(unsafe.Pointer(&values[0]))
}

func count[T any](values []T) C.size_t { return C.size_t(len(values)) }

// chars gives C the bytes of a text that is passed with its length.
func chars(text string) *C.char { return (*C.char)(unsafe.Pointer(unsafe.StringData(text))) }

// view is the reverse of first.
func view[To, From any](start *From, length C.size_t) []To {
	if length == 0 {
		return nil
	}
	return unsafe.Slice((*To)(unsafe.Pointer(start)), length)
}

// cloned copies an array of C's.
func cloned[To, From any](start *From, length C.size_t) []To {
	return append([]To(nil), view[To](start, length)...)
}

func flag(isSet bool, bit C.uint32_t) C.uint32_t {
	if isSet {
		return bit
	}
	return 0
}

func orDefault[T any](options *T) *T { return cmp.Or(options, new(T)) }
