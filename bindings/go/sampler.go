package tenon

// #include <tenon.h>
import "C"

// SamplerOptions are the options of [NewSampler]. The steps apply in the order of the fields.
type SamplerOptions struct {
	Temperature float32 // Zero takes the most likely token.
	TopK        int     // Zero keeps all.
	TopP        float32 // Zero keeps all.
	MinP        float32
	Seed        uint64 // Zero asks the system for one.
}

// A Sampler is sampling settings and a random stream. It serves sequences of any model.
type Sampler struct{ h *handle[*C.tenon_sampler] }

// NewSampler makes a sampler.
func NewSampler(options *SamplerOptions) (*Sampler, error) {
	options = orDefault(options)
	var sampler *C.tenon_sampler
	err := call(func(a *arguments) func() *C.tenon_error {
		raw := C.tenon_sampler_options{
			size:        C.sizeof_tenon_sampler_options,
			temperature: C.float(options.Temperature),
			top_k:       a.uint32("TopK", options.TopK),
			top_p:       C.float(options.TopP),
			min_p:       C.float(options.MinP),
			seed:        C.uint64_t(options.Seed),
		}
		return func() *C.tenon_error { return C.tenon_sampler_create(&raw, &sampler) }
	})
	if err != nil {
		return nil, err
	}
	return &Sampler{newHandle(sampler, func(p *C.tenon_sampler) { C.tenon_sampler_free(p) }, nil)}, nil
}

// Sample chooses the token that follows sequence, without appending it.
func (s *Sampler) Sample(sequence *Sequence) (Token, error) {
	var token C.int32_t
	err := s.h.use(func(sampler *C.tenon_sampler) error {
		return sequence.h.use(func(p *C.tenon_sequence) error { return check(C.tenon_sample(sampler, p, &token)) })
	})
	return Token(token), err
}

// Close frees the sampler.
func (s *Sampler) Close() error { return s.h.close() }
