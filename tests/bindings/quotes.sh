#!/usr/bin/env bash
# Every block of C++, Go or CMake in the bindings' docs stands, indentation aside, in a file that is compiled.
set -euo pipefail
cd "$(dirname "$0")/../.."

on_one_line() { sed -E 's/^\s+//' "$@" | tr '\n' ' '; }
samples=$(on_one_line bindings/cpp/samples/*.cpp bindings/go/{samples/*/*,example_test}.go tests/install/CMakeLists.txt)

for page in docs/{cpp,go,installing}.md; do
    blocks=$(sed -nE '/^```(cpp|go|cmake)$/,/^```$/p' "$page" | on_one_line |
        sed -E 's/```(cpp|go|cmake) //g; s/``` /\n/g')
    [[ -n $blocks ]] || { echo "$page shows no code"; exit 1; }
    while read -r block; do
        [[ $samples == *"$block"* ]] || { echo "$page shows code that no sample has: $block"; exit 1; }
    done <<<"$blocks"
done
