// A streaming chat, a message to a line. Earlier turns are not computed again.
//   chat MODEL_FOLDER
#include <iostream>
#include <tenon.hpp>

int main(int argc, char **argv) try {
    tenon::Model model(tenon::Engine(), argc > 1 ? argv[1] : ".");
    tenon::Generator generator(model);
    tenon::Conversation chat;
    for (std::string line; std::getline(std::cin, line); std::cout << '\n') {
        for (const tenon::Piece &piece : generator.start(chat.append("user", line))) {
            chat.append("assistant", piece.text());
            std::cout << piece.text() << std::flush;
        }
    }
} catch (const tenon::Error &error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
