#!/usr/bin/env bash
# Runs the linters and the tests. It needs Rust, Python 3.11 or later and Chromium, and installs the rest into .venv.
# The slow part also needs a C compiler, and llama.cpp or micromamba.
#   ./test.sh [pytest's options]          the quick part
#   ./test.sh --slow [pytest's options]   only the rest: the labs, the slow tests, and the crates in fixtures/
#   ./test.sh --all [pytest's options]    both
set -euo pipefail
cd "$(dirname "$0")"

case "${1:-}" in
    --all) part=all tests="" && shift ;;
    --slow) part=slow tests="slow" && shift ;;
    *) part=quick tests="not slow" ;;
esac

install_chromium() {
    if command -v chromium >/dev/null || command -v chromium-browser >/dev/null; then
        return
    elif [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium >/dev/null
    else
        echo "Chromium is not on the PATH, so the browser tests will fail. On Debian: sudo apt-get install chromium" >&2
    fi
}

install_llama_cpp() {
    if command -v llama-server >/dev/null; then
        return
    elif command -v micromamba >/dev/null; then
        micromamba create -q -y -p "$PWD/.venv/llama" -c conda-forge 'llama.cpp=*=cpu*'
    else
        echo "Neither llama.cpp nor micromamba is on the PATH, so the tests of llama.cpp will fail." >&2
    fi
}

install_other_runtimes() {
    uv pip install --quiet --group slow
    uv pip install --quiet --group mindspore --target .venv/mindspore
    install_llama_cpp
}

lint_python() {
    ruff format --check
    ruff check
    mypy
}

# All of these use the profile `quick`, so that they share their build scripts and macros, and maturin their crates.
check_workspace() {
    cargo fmt --all --check
    cargo clippy --profile quick --workspace --all-targets --locked -- -D warnings
    cargo test --profile quick --workspace --locked
}

lint_fixture_crates() {
    local fuzz=fixtures/integration/fuzz/Cargo.toml candle=fixtures/examples/candle/Cargo.toml
    cargo fmt --manifest-path $fuzz --check
    cargo clippy --manifest-path $fuzz --locked -- -D warnings
    cargo fmt --manifest-path $candle --check
    cargo clippy --manifest-path $candle --locked -- -D warnings
}

[ -x .venv/bin/python ] || python3 -m venv .venv
source .venv/bin/activate
[ -x .venv/bin/uv ] || pip install --quiet uv
export HF_HUB_DISABLE_TELEMETRY=1 PATH="$PATH:$PWD/.venv/llama/bin"
# The tests start Python many times, and it would compile torch's modules again each time.
unset PYTHONDONTWRITEBYTECODE

# These mostly use one core or wait for downloads, so they run beside cargo.
(
    uv pip install --quiet --group dev
    [ $part = quick ] || install_other_runtimes
    [ $part = slow ] || lint_python
    install_chromium
) &
python_side=$!
trap 'wait' EXIT

[ $part = slow ] || check_workspace
[ $part = quick ] || lint_fixture_crates

wait $python_side
maturin develop --profile quick --uv --locked
# Each worker takes one core, and a file's tests share their models.
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -m "$tests" "$@"
