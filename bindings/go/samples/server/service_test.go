package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"

	"tenon"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestService(t *testing.T) {
	model := must(must(tenon.NewEngine(nil)).Load(t.Context(), os.Getenv("TENON_SMOLLM"), nil))
	serve := func(t *testing.T, options *tenon.GeneratorOptions) (*httptest.Server, *tenon.Generator) {
		generator := must(model.NewGenerator(options))
		server := httptest.NewServer(newService(generator))
		t.Cleanup(server.Close)
		return server, generator
	}
	post := func(server *httptest.Server, kind, body string) *http.Response {
		return must(server.Client().Post(server.URL+"/chat", kind, strings.NewReader(body)))
	}
	const asJSON = "application/json"
	question := func(text string, maxTokens int) string {
		return fmt.Sprintf(`{"messages": [{"role": "user", "content": %q}], "max_tokens": %d}`, text, maxTokens)
	}

	t.Run("each of many clients gets its own answer", func(t *testing.T) {
		server, _ := serve(t, nil)
		var clients sync.WaitGroup
		for country, city := range map[string]string{"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"} {
			clients.Add(1)
			go func() {
				defer clients.Done()
				response := post(server, asJSON, question("What is the capital of "+country+"?", 7))
				defer response.Body.Close()
				var text string
				var last line
				for lines := json.NewDecoder(response.Body); lines.Decode(&last) == nil; {
					text += last.Text
				}
				if !strings.Contains(text, city) || last.Finish != "length" {
					t.Errorf("%s: got %q, then %+v", country, text, last)
				}
			}()
		}
		clients.Wait()
	})

	t.Run("a client that leaves cancels its request", func(t *testing.T) {
		server, generator := serve(t, nil)
		response := post(server, asJSON, question("Write a very long story.", 0))
		must(response.Body.Read(make([]byte, 1)))
		response.Body.Close()
		server.Close()
		if spent, counters := must(generator.Step(1)), must(generator.Counters()); spent != 0 || counters.FailedRequests != 1 {
			t.Errorf("%d tokens of work were left: %+v", spent, counters)
		}
	})

	t.Run("refusals have their status and cause", func(t *testing.T) {
		server, generator := serve(t, &tenon.GeneratorOptions{ContextTokens: 64, MaxRunning: 1, MaxQueued: 1})
		for range 2 {
			defer must(generator.Start(t.Context(), tenon.Text("Waiting"), nil)).Close()
		}
		for _, test := range []struct {
			kind, body string
			status     int
			cause      string
		}{
			{"text/plain", question("Hello", 1), http.StatusUnsupportedMediaType, "Content-Type"},
			{asJSON, "{", http.StatusBadRequest, "EOF"},
			{asJSON, question("Hello", -1), http.StatusBadRequest, "MaxTokens"},
			{asJSON, question(strings.Repeat("word ", 64), 1), http.StatusRequestEntityTooLarge, "64"},
			{asJSON, question(strings.Repeat("a", maxBodyBytes), 1), http.StatusRequestEntityTooLarge, "too large"},
			{asJSON, question("Hello", 1), http.StatusServiceUnavailable, "queue"},
		} {
			response := post(server, test.kind, test.body)
			cause := string(must(io.ReadAll(response.Body)))
			response.Body.Close()
			if response.StatusCode != test.status || !strings.Contains(cause, test.cause) {
				t.Errorf("got %s, %q; want %d, %q", response.Status, cause, test.status, test.cause)
			}
		}
	})
}
