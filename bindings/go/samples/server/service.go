package main

import (
	"encoding/json"
	"errors"
	"mime"
	"net/http"
	"time"

	"tenon"
)

const (
	maxBodyBytes    = 1 << 20
	maxAnswerTokens = 1024
	// A client that takes nothing for this long is dropped.
	writeTimeout = 30 * time.Second
)

type question struct {
	Messages    []tenon.Message `json:"messages"`
	MaxTokens   int             `json:"max_tokens"`
	Temperature float32         `json:"temperature"`
	Seed        uint64          `json:"seed"`
}

// An answer is a line of JSON for each piece. The last one has Finish or Error.
type line struct {
	Text   string `json:"text"`
	Finish string `json:"finish,omitempty"`
	Error  string `json:"error,omitempty"`
}

func newService(generator *tenon.Generator) http.Handler {
	service := http.NewServeMux()
	service.HandleFunc("POST /chat", func(w http.ResponseWriter, r *http.Request) {
		// Any web page can make a browser post other types.
		if kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind != "application/json" {
			http.Error(w, "the Content-Type must be application/json", http.StatusUnsupportedMediaType)
			return
		}
		request, err := start(generator, r)
		if err != nil {
			http.Error(w, err.Error(), statusOf(err))
			return
		}
		defer request.Close()
		stream(w, request)
	})
	return http.MaxBytesHandler(service, maxBodyBytes)
}

// The request is cancelled when its client goes away.
func start(generator *tenon.Generator, r *http.Request) (*tenon.Request, error) {
	var asked question
	if err := json.NewDecoder(r.Body).Decode(&asked); err != nil {
		return nil, err
	}
	if asked.MaxTokens == 0 || asked.MaxTokens > maxAnswerTokens {
		asked.MaxTokens = maxAnswerTokens
	}
	options := tenon.RequestOptions{MaxTokens: asked.MaxTokens, Temperature: asked.Temperature, Seed: asked.Seed}
	return generator.Start(r.Context(), tenon.Chat{Messages: asked.Messages}, &options)
}

func stream(w http.ResponseWriter, request *tenon.Request) {
	w.Header().Set("Content-Type", "application/x-ndjson")
	encoder, client := json.NewEncoder(w), http.NewResponseController(w)
	for piece, err := range request.Pieces() {
		next := line{Text: piece.Text}
		if err != nil {
			next.Error = err.Error()
		} else if piece.Finish != tenon.FinishNone {
			next.Finish = piece.Finish.String()
		}
		client.SetWriteDeadline(time.Now().Add(writeTimeout))
		if encoder.Encode(next) != nil || client.Flush() != nil {
			return
		}
	}
}

func statusOf(err error) int {
	var tooLarge *http.MaxBytesError
	switch {
	case errors.As(err, &tooLarge), errors.Is(err, tenon.ErrContextFull):
		return http.StatusRequestEntityTooLarge
	case errors.Is(err, tenon.ErrBusy), errors.Is(err, tenon.ErrOutOfMemory):
		return http.StatusServiceUnavailable
	case errors.Is(err, tenon.ErrInternal), errors.Is(err, tenon.ErrUnsupported), errors.Is(err, tenon.ErrClosed):
		return http.StatusInternalServerError
	}
	return http.StatusBadRequest
}
