#!/usr/bin/env bash
# The chat program that the arguments name remembers an earlier turn.
set -euo pipefail
answers=$(printf '%s\n' 'My name is Amara. Say hello.' 'What is my name?' | "$@")
[[ $(tail -n 1 <<<"$answers") == *Amara* && $(wc -l <<<"$answers") -ge 2 ]] || { echo "$answers"; exit 1; }
