#!/usr/bin/env bash
# The shared library exports the functions of the header, and nothing else.
set -euo pipefail
diff <(nm -D --defined-only "$1" | awk '{print $3}' | sort) \
     <(grep -v '^ *//' "$2" | grep -oE '\btenon_\w+\(' | tr -d '(' | sort)
