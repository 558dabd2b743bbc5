# Sourced by the other scripts, from the repository's root. Puts the tools that tests and checks need on PATH,
# installing them under target/ on first use.
tools=$PWD/target/tools
wanted="cmake>=3.18 ninja ruff==0.17.8 mypy==2.5.0"
if [ "$(cat "$tools/installed" 2>/dev/null)" != "$wanted" ]; then
    python3 -m venv "$tools"
    # shellcheck disable=SC2086
    "$tools/bin/pip" install --quiet $wanted
    echo "$wanted" >"$tools/installed"
fi
PATH=$tools/bin:$PATH
source scripts/tools-go.sh
