#!/usr/bin/env bash
# Installs Tenon outside the checkout, with copies of the programs that are built against it.
#   setup.sh LINK BUILT_FOLDER    LINK then leads to that place
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
outside=$(mktemp -d)
ln -sfn "$outside" "$1"

# It is staged and then moved, so nothing in it may depend on where it was put.
DESTDIR=$outside/staging "$root/scripts/install" --from "$2" /opt/tenon
mv "$outside/staging/opt/tenon" "$outside/prefix"
cp "$root"/{tests/install/{CMakeLists.txt,neighbour.*},examples/chat.c,bindings/cpp/samples/chat.cpp} "$outside"
cp -r "$root/bindings/go/samples" "$outside/go"
install -D --mode=644 "$root/benches/go/main.go" "$outside/go/bench/main.go"
cd "$outside/go"
go mod init samples
go mod edit -require tenon@v0.0.0 -replace "tenon=$outside/prefix/share/tenon/go"
