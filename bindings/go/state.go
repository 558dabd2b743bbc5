package tenon

// #include <tenon.h>
import "C"

import (
	"io"
	"unsafe"
)

// SavedSize returns the bytes that saving the sequence would take now.
func (s *Sequence) SavedSize() int {
	return peek(s.h, func(p *C.tenon_sequence) int { return int(C.tenon_sequence_saved_size(p)) })
}

// Save returns the sequence's state, for [Model.Restore].
func (s *Sequence) Save() ([]byte, error) {
	return get(s.h, func(p *C.tenon_sequence) ([]byte, error) {
		for {
			var written C.size_t
			state := make([]byte, C.tenon_sequence_saved_size(p))
			err := check(C.tenon_sequence_save(p, unsafe.Pointer(first[byte](state)), count(state), &written))
			if err == nil {
				return state[:written], nil
			}
			// Another goroutine may have appended in between.
			if C.tenon_sequence_saved_size(p) <= count(state) {
				return nil, err
			}
		}
	})
}

// WriteTo writes what [Sequence.Save] returns.
func (s *Sequence) WriteTo(w io.Writer) (int64, error) {
	state, err := s.Save()
	if err != nil {
		return 0, err
	}
	written, err := w.Write(state)
	return int64(written), err
}

// SaveFile writes the state to a file that only its owner may read. The file is replaced whole or not at all.
func (s *Sequence) SaveFile(path string) error {
	return callOn(s.h, func(p *C.tenon_sequence, a *arguments) func() *C.tenon_error {
		path := a.string("the path", path)
		return func() *C.tenon_error { return C.tenon_sequence_save_file(p, path) }
	})
}

// Restore makes a sequence from a saved state. One that is cut, damaged or of another model is [ErrInvalidState].
func (m *Model) Restore(state []byte, options *SequenceOptions) (*Sequence, error) {
	return newSequence(m.h, m.sizes(), options,
		func(p *C.tenon_model, raw *C.tenon_sequence_options, out **C.tenon_sequence) *C.tenon_error {
			if len(state) == 0 {
				return C.tenon_sequence_restore(p, nil, 0, raw, out)
			}
			return C.tenon_sequence_restore(p, unsafe.Pointer(&state[0]), count(state), raw, out)
		})
}

// RestoreFrom is [Model.Restore] with all that r gives. Bound a source that you do not trust with [io.LimitReader].
func (m *Model) RestoreFrom(r io.Reader, options *SequenceOptions) (*Sequence, error) {
	state, err := io.ReadAll(r)
	if err != nil {
		return nil, &Error{Code: ErrIO, Message: "cannot read the state", Cause: err}
	}
	return m.Restore(state, options)
}

// RestoreFile is [Model.Restore] from a file.
func (m *Model) RestoreFile(path string, options *SequenceOptions) (*Sequence, error) {
	var a arguments
	defer a.Unpin()
	file := a.string("the path", path)
	if a.err != nil {
		return nil, a.err
	}
	return newSequence(m.h, m.sizes(), options,
		func(p *C.tenon_model, raw *C.tenon_sequence_options, out **C.tenon_sequence) *C.tenon_error {
			return C.tenon_sequence_restore_file(p, file, raw, out)
		})
}
