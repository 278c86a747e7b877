#!/usr/bin/env bash
# Runs every linter and test. It needs Rust and Python 3.11 or later, and installs the rest into .venv.
set -euo pipefail
cd "$(dirname "$0")"

[ -x .venv/bin/python ] || python3 -m venv .venv
source .venv/bin/activate
[ -x .venv/bin/uv ] || pip install --quiet uv
uv pip install --quiet --group dev
export HF_HUB_DISABLE_TELEMETRY=1

cargo fmt --all --check
cargo clippy --workspace --all-targets --locked -- -D warnings
ruff format --check
ruff check
mypy

cargo test --workspace --locked
maturin develop --release --uv --locked
pytest "$@"
