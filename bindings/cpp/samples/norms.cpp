// Prints how long the hidden state of a text's last token is after each layer.
//   norms MODEL_FOLDER TEXT
#include <cmath>
#include <iostream>
#include <numeric>
#include <tenon.hpp>

int main(int argc, char **argv) try {
    if (argc != 3) throw std::invalid_argument("usage: norms MODEL_FOLDER TEXT");
    tenon::Model model(tenon::Engine(), argv[1]);
    std::vector<float> norms(model.layers());
    tenon::Flow flow(model);
    for (size_t layer = 0; layer < model.layers(); layer++) {
        flow.call(layer + 1, "norm", [&norms, layer](tenon::MutableRows rows, size_t) {
            auto last = rows[rows.count - 1];
            norms[layer] = std::sqrt(std::inner_product(last.begin(), last.end(), last.begin(), 0.0f));
        });
    }
    tenon::Sequence(flow.build()).prefill(model.tokenize(argv[2]));
    for (size_t layer = 0; layer < norms.size(); layer++) {
        std::cout << "layer " << layer << ": " << norms[layer] << '\n';
    }
} catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
