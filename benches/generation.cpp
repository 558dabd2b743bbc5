// Times generation through tenon.hpp against the bare decode loop of tenon.h, and prints a table.
//   cpp_speed MODEL_FOLDER stored|q8|q4 ROUNDS
// The two sides take turns at each token, so that a change in the machine's speed hits both alike.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>

#include <tenon.hpp>

namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr size_t ANSWER = 48;
constexpr auto CHAT = R"([{"role": "user", "content": "List twenty scientists as JSON, with a summary of each."}])";
constexpr auto SCHEMA = R"({"type": "array", "minItems": 20, "items": {"type": "object",
    "required": ["name", "summary"], "additionalProperties": false,
    "properties": {"name": {"type": "string"}, "summary": {"type": "string"}}}})";

double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

void compare(const char *name, const tenon::Model &model, tenon::RequestOptions options, int rounds) {
    tenon::Generator generator(model);
    tenon::Sequence prompt(model);
    prompt.prefill(model.tokenize_chat(CHAT));
    std::vector<float> logits(model.vocab_size());
    std::vector<double> bare_times, our_times, ratios;
    options.max_tokens = ANSWER;
    options.no_drafting = options.ignore_end_tokens = true;
    while (rounds-- > 0) {
        options.seed++;
        tenon::Sequence sequence = prompt.fork();
        tenon::Request request = generator.start_chat(CHAT, options);
        tenon::Token previous = request.pull()->token();
        Milliseconds bare{}, ours{};
        std::string text;
        auto asked = Clock::now();
        for (const tenon::Piece &piece : request) {
            text += piece.text();
            auto answered = Clock::now();
            ours += answered - asked;
            tenon::check(tenon_decode(sequence.get(), std::exchange(previous, piece.token())));
            tenon::check(tenon_sequence_logits(sequence.get(), logits.data(), logits.size()));
            asked = Clock::now();
            bare += asked - answered;
        }
        auto steps = static_cast<double>(sequence.length() - prompt.length());
        bare_times.push_back(bare.count() / steps);
        our_times.push_back(ours.count() / steps);
        ratios.push_back(bare / ours);
    }
    std::printf("| %s | %.3f | %.3f | %.3fx |\n", name, median(bare_times), median(our_times), median(ratios));
}

} // namespace

int main(int argc, char **argv) try {
    using tenon::Weights;
    const std::map<std::string, Weights> weights = {
        {"stored", Weights::stored}, {"q8", Weights::q8}, {"q4", Weights::q4}};
    int rounds = argc == 4 ? std::atoi(argv[3]) : 0;
    if (rounds < 1 || !weights.count(argv[2])) {
        throw std::invalid_argument("usage: cpp_speed MODEL_FOLDER stored|q8|q4 ROUNDS");
    }
    tenon::Model model(tenon::Engine(), argv[1], {weights.at(argv[2])});

    tenon::RequestOptions greedy, sampled;
    greedy.greedy = true;
    sampled.temperature = 0.8f;
    sampled.top_k = -1;
    sampled.top_p = 0.9f;
    tenon::RequestOptions constrained = sampled;
    constrained.json_schema = SCHEMA;
    std::puts("| Work | Bare loop, ms a token | C++ | Speed |\n|---|---|---|---|");
    compare("greedy", model, greedy, rounds);
    compare("temperature, top-p", model, sampled, rounds);
    compare("schema", model, constrained, rounds);
} catch (const std::exception &error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
}
