package tenon

import (
	"encoding/json"
	"maps"
	"unicode/utf8"
)

// A Chat is messages for the model's template. Reasoning and tool calls in the answer come back parsed.
type Chat struct {
	Messages []Message
	// Tools are encoded as JSON. A [json.RawMessage] keeps the order of its keys, which the model sees.
	Tools []any
	// Variables are further arguments of the template, such as "enable_thinking".
	Variables map[string]any
}

// A Message is one turn of a chat.
type Message struct {
	// Role is "system", "user", "assistant" or "tool" for most templates.
	Role      string     `json:"role"`
	Content   string     `json:"content"`
	Reasoning string     `json:"reasoning_content,omitempty"`
	ToolCalls []ToolCall `json:"tool_calls,omitempty"`
	// ToolCallID names the call whose result this message is.
	ToolCallID string `json:"tool_call_id,omitempty"`
}

// A ToolCall is the model's wish that a tool be run.
type ToolCall struct {
	ID       string       `json:"id"`
	Type     string       `json:"type,omitempty"`
	Function FunctionCall `json:"function"`
}

// A FunctionCall names a tool, and gives its arguments.
type FunctionCall struct {
	Name      string          `json:"name"`
	Arguments json.RawMessage `json:"arguments"`
}

// Add adds a piece of an answer to the message.
func (m *Message) Add(piece Piece) {
	m.Content += piece.Text
	m.Reasoning += piece.Reasoning
	m.ToolCalls = append(m.ToolCalls, piece.ToolCalls...)
}

// JSON encodes the chat.
func (c Chat) JSON() (ChatJSON, error) {
	for index, message := range c.Messages {
		// encoding/json would replace such bytes in silence.
		if !utf8.ValidString(message.Content) || !utf8.ValidString(message.Reasoning) {
			return nil, invalid("message %d is not UTF-8", index)
		}
	}
	object := map[string]any{}
	maps.Copy(object, c.Variables)
	object["messages"] = c.Messages
	if len(c.Tools) > 0 {
		object["tools"] = c.Tools
	}
	encoded, err := json.Marshal(object)
	if err != nil {
		return nil, &Error{Code: ErrInvalidArgument, Message: "cannot encode the chat", Cause: err}
	}
	return encoded, nil
}
