// Package tenon runs language models inside a Go program, through the installed Tenon library.
//
// An [Engine] loads a [Model]. A [Generator] answers any number of prompts at once with it, a [Sequence] takes tokens
// and gives logits, and a [Flow] changes what the model computes. tenon.h documents the calls and options in full.
//
// # Handles
//
// Every type with a Close method owns memory of the library's, and may be used by any number of goroutines. Handles
// may be closed in any order, and more than once. Close never waits: calls that are under way finish, and the last one
// frees the memory. Later calls fail with [ErrClosed], or give zero if they cannot fail. The garbage collector closes
// a handle that was dropped, but does not know its size and so is in no hurry.
//
// # Options
//
// Nil options and zero fields mean the defaults.
//
// # Callbacks
//
// The library calls a function of yours on a goroutine that is inside one of its calls. The function must not use
// this package, though it may cancel a context, and must not end its goroutine, as t.Fatal does. A panic in it is
// recovered, and becomes a [PanicError].
package tenon
