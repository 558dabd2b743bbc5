// An HTTP service that streams answers to many clients at once. It has no authentication.
//
//	server [-listen 127.0.0.1:8080] MODEL_FOLDER
//	curl -N 127.0.0.1:8080/chat --json '{"messages": [{"role": "user", "content": "Hello"}]}'
package main

import (
	"context"
	"flag"
	"log"
	"log/slog"
	"net/http"
	"time"

	"tenon"
)

func main() {
	address := flag.String("listen", "127.0.0.1:8080", "the address to listen on")
	flag.Parse()
	log.Fatal(serve(*address, flag.Arg(0)))
}

func serve(address, folder string) error {
	engine, err := tenon.NewEngine(nil)
	if err != nil {
		return err
	}
	defer engine.Close()
	model, err := engine.Load(context.Background(), folder, nil)
	if err != nil {
		return err
	}
	defer model.Close()
	generator, err := model.NewGenerator(&tenon.GeneratorOptions{Logger: slog.Default()})
	if err != nil {
		return err
	}
	defer generator.Close()
	log.Printf("serving POST http://%s/chat", address)
	server := http.Server{Addr: address, Handler: newService(generator), ReadTimeout: 30 * time.Second}
	return server.ListenAndServe()
}
