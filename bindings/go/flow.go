package tenon

// #include <tenon.h>
import "C"

// An Output is what [Sequence.Forward] gives.
type Output uint32

const (
	OutputLastLogits       Output = C.TENON_OUTPUT_LAST_LOGITS       // The logits after the last token.
	OutputLogits           Output = C.TENON_OUTPUT_LOGITS            // The logits after each token.
	OutputLogProbabilities Output = C.TENON_OUTPUT_LOG_PROBABILITIES // Their logarithmic softmax.
	OutputHidden           Output = C.TENON_OUTPUT_HIDDEN            // Each hidden state after the final norm.
	OutputMeanHidden       Output = C.TENON_OUTPUT_MEAN_HIDDEN       // The mean of those.
	OutputLastHidden       Output = C.TENON_OUTPUT_LAST_HIDDEN       // The last of those.
)

// FlowOptions are the options of [Model.NewFlow]. A size of zero is free.
type FlowOptions struct {
	Output      Output
	Decode      bool // A call appends one token to each sequence.
	DynamicSeq  bool // Other lengths than Seq are taken too.
	DynamicPast bool // Other lengths than Past are taken too.
	ExportKV    bool // Each layer's keys and values are outputs too.
	CustomMask  bool // An input may bring a mask and positions.
	Batch       int  // The most sequences in a call.
	Seq         int  // Without Decode, the tokens that a call appends to each sequence.
	Past        int  // With Decode, the tokens that each sequence holds before a call.
}

// A Preset is what a [Profile] starts from.
type Preset uint32

const (
	PresetPrefill Preset = C.TENON_PROFILE_PREFILL // The longest steps that the device takes.
	PresetDecode  Preset = C.TENON_PROFILE_DECODE  // Steps of up to 64 tokens.
)

// Fusion says whether norms and residual additions are part of the products beside them.
type Fusion uint32

const (
	FusionOn  Fusion = C.TENON_FUSION_ON
	FusionOff Fusion = C.TENON_FUSION_OFF
)

// A Profile changes how a flow runs, and not what it means.
type Profile struct {
	Preset      Preset
	Fusion      Fusion
	ChunkTokens int // The most tokens in one pass over the weights.
}

// A Stage is shown the hidden states of a sequence's tokens from position on. It may change them, and must not keep
// them. Its error fails, with [ErrCallback], every call and request that the step serves. Rewinding runs tokens again,
// so it should depend on its arguments alone.
type Stage func(rows Rows, position int) error

// A Flow is a model's stages and settings, open to change. A place is the number of layers before a stage.
type Flow struct{ h *handle[*C.tenon_flow] }

// NewFlow starts from the model's stock stages.
func (m *Model) NewFlow(options *FlowOptions) (*Flow, error) {
	options = orDefault(options)
	h, err := derive(m.h, func(p *C.tenon_flow) { C.tenon_flow_free(p) }, func(p *C.tenon_model, out **C.tenon_flow) error {
		return call(func(a *arguments) func() *C.tenon_error {
			raw := C.tenon_flow_options{
				size:   C.sizeof_tenon_flow_options,
				output: C.uint32_t(options.Output),
				flags: flag(options.Decode, C.TENON_FLOW_DECODE) |
					flag(options.DynamicSeq, C.TENON_FLOW_DYNAMIC_SEQ) |
					flag(options.DynamicPast, C.TENON_FLOW_DYNAMIC_PAST) |
					flag(options.ExportKV, C.TENON_FLOW_EXPORT_KV) |
					flag(options.CustomMask, C.TENON_FLOW_CUSTOM_MASK),
				batch: a.size("Batch", options.Batch),
				seq:   a.size("Seq", options.Seq),
				past:  a.size("Past", options.Past),
			}
			return func() *C.tenon_error { return C.tenon_flow_create(p, &raw, out) }
		})
	})
	if err != nil {
		return nil, err
	}
	return &Flow{h}, nil
}

// SetProfile replaces the preset of the flow's mode.
func (f *Flow) SetProfile(profile Profile) error {
	return callOn(f.h, func(p *C.tenon_flow, a *arguments) func() *C.tenon_error {
		raw := C.tenon_profile_options{
			size:         C.sizeof_tenon_profile_options,
			preset:       C.uint32_t(profile.Preset),
			fusion:       C.uint32_t(profile.Fusion),
			chunk_tokens: a.size("ChunkTokens", profile.ChunkTokens),
		}
		return func() *C.tenon_error { return C.tenon_flow_set_profile(p, &raw) }
	})
}

// ProfileNear takes the profile from tenon.toml in or beside weights, if there is one. [Flow.Build] reads it.
func (f *Flow) ProfileNear(weights string) error {
	return callOn(f.h, func(p *C.tenon_flow, a *arguments) func() *C.tenon_error {
		weights := a.string("the path", weights)
		return func() *C.tenon_error { return C.tenon_flow_profile_near(p, weights) }
	})
}

// AddVector adds a copy of vector to each token's hidden state.
func (f *Flow) AddVector(place int, vector []float32) error {
	return callOn(f.h, func(p *C.tenon_flow, a *arguments) func() *C.tenon_error {
		place := a.size("the place", place)
		return func() *C.tenon_error { return C.tenon_flow_add_vector(p, place, first[C.float](vector), count(vector)) }
	})
}

// Capture keeps the hidden states, which [Outputs.Capture] then gives by name.
func (f *Flow) Capture(place int, name string) error {
	return callOn(f.h, func(p *C.tenon_flow, a *arguments) func() *C.tenon_error {
		place, name := a.size("the place", place), a.string("the name", name)
		return func() *C.tenon_error { return C.tenon_flow_capture(p, place, name) }
	})
}

// Call has stage called for each sequence of each step, one call at a time. A saved state knows it by name.
// The stage, and all that it refers to, is kept until the flow and all that was made from it are closed.
func (f *Flow) Call(place int, name string, stage Stage) error {
	data := newUserData(stage)
	err := callOn(f.h, func(p *C.tenon_flow, a *arguments) func() *C.tenon_error {
		a.require(stage != nil, "the stage is nil")
		place, name := a.size("the place", place), a.string("the name", name)
		return func() *C.tenon_error { return C.tenon_flow_call(p, place, name, stageFunction, data, releaseFunction) }
	})
	if err != nil {
		tenonGoRelease(data)
	}
	return err
}

// SkipLayer leaves out a layer, counted from zero. The places keep their numbers.
func (f *Flow) SkipLayer(layer int) error {
	return callOn(f.h, func(p *C.tenon_flow, a *arguments) func() *C.tenon_error {
		layer := a.size("the layer", layer)
		return func() *C.tenon_error { return C.tenon_flow_skip_layer(p, layer) }
	})
}

// AddLayer runs a layer once more, with a cache of its own.
func (f *Flow) AddLayer(place, layer int) error {
	return callOn(f.h, func(p *C.tenon_flow, a *arguments) func() *C.tenon_error {
		place, layer := a.size("the place", place), a.size("the layer", layer)
		return func() *C.tenon_error { return C.tenon_flow_add_layer(p, place, layer) }
	})
}

// Build makes a model that runs the flow as it is now, on the same weights.
func (f *Flow) Build() (*Model, error) {
	return newModel(f.h, func(p *C.tenon_flow, out **C.tenon_model) error { return check(C.tenon_flow_build(p, out)) })
}

// Close frees the flow. The models built from it go on working.
func (f *Flow) Close() error { return f.h.close() }
