#!/usr/bin/env bash
# Uses the copy that setup.sh installed, in one of the ways that the docs describe.
#   use.sh LINK WAY
set -euo pipefail
tests=$(cd "$(dirname "$0")/.." && pwd)
cd -P "$1"
prefix=$PWD/prefix
export PKG_CONFIG_PATH=$prefix/lib/pkgconfig
unset LD_LIBRARY_PATH

# chats shared|static PROGRAM
chats() {
    local loaded
    loaded=$(ldd "$2" | awk '$1 ~ /libtenon/ { print $1, $3 }')
    if [[ $1 == shared ]]; then
        [[ $loaded == "libtenon.so.0 $prefix/"* ]]
    else
        [[ -z $loaded ]]
    fi || { echo "$2 should be $1, and loads: $loaded"; exit 1; }
    bash "$tests/c/chat.sh" "$2" "$TENON_SMOLLM"
}

# shellcheck disable=SC2046
case $2 in
files)
    [[ $("$prefix/bin/tenon" --version) == "tenon $(pkg-config --modversion tenon)" ]]
    diff <(ls "$prefix/include") <(printf '%s\n' tenon.h tenon.hpp tenon_mpi.hpp | sort)
    diff <(nm -g --defined-only "$prefix/lib/libtenon.a" | awk 'NF == 3 { print $3 }') \
         <(nm -D --defined-only "$prefix/lib/libtenon.so" | awk '{ print $3 }')
    ;;
pkg_config)
    cc chat.c $(pkg-config --cflags --libs tenon) -o chat_shared
    cc chat.c $(pkg-config --cflags --libs tenon-static) -o chat_static
    chats shared ./chat_shared
    chats static ./chat_static
    ;;
cmake)
    cmake -S . -B build -G Ninja -DCMAKE_PREFIX_PATH="$prefix"
    cmake --build build
    chats shared build/chat_shared
    chats static build/chat_static
    ;;
beside_rust)
    # With LTO it is one object that has its own runtime, which the linker cannot share with Tenon's.
    rustc --edition 2024 --crate-type staticlib -C lto -C opt-level=1 neighbour.rs
    cc neighbour.c libneighbour.a $(pkg-config --cflags --libs tenon-static) -o neighbour
    ./neighbour "$TENON_SMOLLM"
    ;;
go)
    # Always with -race, so that the standard library is compiled once.
    cd go
    go build -race -ldflags=-w -o chat_shared ./chat
    go build -race -ldflags=-w -o chat_static -tags tenon_static ./chat
    chats shared ./chat_shared
    chats static ./chat_static
    ;;
go_tests)
    cd go
    go test -race -vet=off -count=1 -exec "env GOGC=1" tenon ./...
    ;;
*)
    echo "unknown way: $2"
    exit 2
    ;;
esac
