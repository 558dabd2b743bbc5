// A streaming chat, a message to a line. Earlier turns are not computed again.
//
//	chat MODEL_FOLDER
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"log"
	"os"

	"tenon"
)

func main() {
	flag.Parse()
	ctx := context.Background()
	engine := must(tenon.NewEngine(nil))
	model := must(engine.Load(ctx, flag.Arg(0), nil))
	generator := must(model.NewGenerator(nil))
	var chat tenon.Chat
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); fmt.Println() {
		chat.Messages = append(chat.Messages, tenon.Message{Role: "user", Content: lines.Text()})
		answer := tenon.Message{Role: "assistant"}
		for piece, err := range generator.Stream(ctx, chat, nil) {
			answer.Add(must(piece, err))
			fmt.Print(piece.Text)
		}
		chat.Messages = append(chat.Messages, answer)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
