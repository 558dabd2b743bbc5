#!/usr/bin/env bash
# Today's header still has every function, constant and type of a frozen one, and structs have grown only at the end.
# The `exports` test ties today's header to the library's symbols.
#   declarations.sh FROZEN_HEADER HEADER
set -euo pipefail

# A line for each declaration, with the closing of a struct on a line of its own.
declarations() {
    sed 's|//.*||' "$1" | awk '/^#define/ { print; next } /^#/ { next } { $1 = $1; printf "%s%s", $0, /^[^}]*\);$|^}|^typedef[^{]*;$/ ? "\n" : " " }' |
        sed -E 's/ +/ /g; s/^ //; s/ (\} \w+;)$/\n\1/'
}

current=$(declarations "$2")
declarations "$1" | while read -r line; do
    # A struct's fields are a prefix of today's. Everything else is a whole line.
    [[ $'\n'$current$'\n' == *$'\n'"$line"[$'\n ']* ]] || { echo "gone or changed: $line"; exit 1; }
done
