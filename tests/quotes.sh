#!/usr/bin/env bash
# Every block of C, C++, Go, Rust or CMake in the README and the manual stands, indentation aside, in a file that the
# tests compile and run.
set -euo pipefail
cd "$(dirname "$0")/.."

on_one_line() { sed -E 's/^\s+//' "$@" | tr '\n' ' '; }

# quoted_from LANGUAGE FILES...
quoted_from() {
    local sources page block blocks=0
    sources=$(on_one_line "${@:2}")
    for page in README.md docs/*.md; do
        while read -r block; do
            [[ $sources == *"$block"* ]] || { echo "$page shows $1 that no test runs: $block"; exit 1; }
            blocks=$((blocks + 1))
        done < <(sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/p" "$page" | on_one_line | sed "s/\`\`\`$1 //g; s/\`\`\` /\n/g")
    done
    ((blocks > 0)) || { echo "no page shows $1"; exit 1; }
}

quoted_from c examples/*.c tests/c/manual.c
quoted_from cpp bindings/cpp/samples/*.cpp
quoted_from go bindings/go/{samples/*/*,example_test}.go
quoted_from rust src/models/*.rs tests/rust/flows/*.rs
quoted_from cmake tests/install/CMakeLists.txt
