package tenon

// #include <tenon.h>
import "C"

// Version returns the library's version, such as "0.1.0".
func Version() string { return C.GoString(C.tenon_version()) }

// A Device is where an engine computes.
type Device uint32

const (
	DeviceAuto Device = C.TENON_DEVICE_AUTO // The best that is known to work.
	DeviceCPU  Device = C.TENON_DEVICE_CPU
	DeviceCUDA Device = C.TENON_DEVICE_CUDA
)

// EngineOptions are the options of [NewEngine].
type EngineOptions struct {
	Device Device
	// Threads is the most threads that work on a call. Zero means as many as the process may use.
	Threads int
	// MemoryBytes bounds one model's weights. Routed experts that do not fit are read from the checkpoint.
	MemoryBytes int
	// Rank is this engine's number among the Ranks that share each model's routed experts.
	Rank, Ranks int
	// AllReduce replaces each value by its sum over all ranks. It must not keep the slice.
	AllReduce func(values []float32) error
}

// An Engine is a device and its workers, which sleep until there is work.
type Engine struct{ h *handle[*C.tenon_engine] }

// NewEngine starts an engine.
func NewEngine(options *EngineOptions) (*Engine, error) {
	options = orDefault(options)
	var engine *C.tenon_engine
	var kept *callbacks
	err := call(func(a *arguments) func() *C.tenon_error {
		raw := C.tenon_engine_options{
			size:         C.sizeof_tenon_engine_options,
			device:       C.uint32_t(options.Device),
			threads:      a.uint32("Threads", options.Threads),
			memory_bytes: a.size("MemoryBytes", options.MemoryBytes),
			rank:         a.uint32("Rank", options.Rank),
			ranks:        a.uint32("Ranks", options.Ranks),
		}
		if options.AllReduce != nil {
			kept = newCallbacks(options.AllReduce, nil)
			raw.all_reduce, raw.all_reduce_context = allReduceFunction, kept.data
		}
		return func() *C.tenon_error { return C.tenon_engine_create(&raw, &engine) }
	})
	if err != nil {
		return nil, err
	}
	return &Engine{newHandle(engine, func(p *C.tenon_engine) { C.tenon_engine_free(p) }, kept)}, nil
}

// Device returns the device in use.
func (e *Engine) Device() Device {
	return peek(e.h, func(p *C.tenon_engine) Device { return Device(C.tenon_engine_device(p)) })
}

// Description returns the device in words, such as "CPU, AVX2, 8 threads".
func (e *Engine) Description() string {
	return peek(e.h, func(p *C.tenon_engine) string { return C.GoString(C.tenon_engine_description(p)) })
}

// Close gives up the handle. The workers stop once all that was made from it is closed too.
func (e *Engine) Close() error { return e.h.close() }
