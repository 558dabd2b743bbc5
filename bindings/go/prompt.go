package tenon

// #include <tenon.h>
import "C"

// A Prompt is a [Text], [Tokens], a [Chat], a [ChatJSON] or a [*Conversation].
type Prompt interface {
	start(starting) error
}

// starting is the arguments that every way to start a request has.
type starting struct {
	generator *C.tenon_generator
	options   *C.tenon_request_options
	out       **C.tenon_request
}

// A Text is a raw prompt, to be continued.
type Text string

func (t Text) start(s starting) error {
	return check(C.tenon_generator_start_text(s.generator, chars(string(t)), C.size_t(len(t)), s.options, s.out))
}

// Tokens are a prompt to be continued.
type Tokens []Token

func (t Tokens) start(s starting) error {
	return check(C.tenon_generator_start_tokens(s.generator, first[C.int32_t](t), count(t), s.options, s.out))
}

// A ChatJSON is a list of messages, or an object with "messages" and further variables for the model's template.
type ChatJSON []byte

func (c ChatJSON) start(s starting) error {
	return check(C.tenon_generator_start_chat(s.generator, first[C.char](c), count(c), s.options, s.out))
}

func (c Chat) start(s starting) error {
	encoded, err := c.JSON()
	if err != nil {
		return err
	}
	return encoded.start(s)
}

// A Conversation collects the messages of a plain chat.
type Conversation struct {
	h *handle[*C.tenon_conversation]
}

// NewConversation makes a conversation with no messages.
func NewConversation() (*Conversation, error) {
	var conversation *C.tenon_conversation
	if err := check(C.tenon_conversation_create(&conversation)); err != nil {
		return nil, err
	}
	return &Conversation{newHandle(conversation, func(p *C.tenon_conversation) { C.tenon_conversation_free(p) }, nil)}, nil
}

// Append adds text to the last message if that has the same role, and otherwise starts a message with it.
func (c *Conversation) Append(role, text string) error {
	return callOn(c.h, func(p *C.tenon_conversation, a *arguments) func() *C.tenon_error {
		role := a.string("the role", role)
		return func() *C.tenon_error { return C.tenon_conversation_append(p, role, chars(text), C.size_t(len(text))) }
	})
}

func (c *Conversation) start(s starting) error {
	return c.h.use(func(p *C.tenon_conversation) error {
		return check(C.tenon_generator_start_conversation(s.generator, p, s.options, s.out))
	})
}

// Close frees the conversation.
func (c *Conversation) Close() error { return c.h.close() }
