#!/usr/bin/env bash
# usage: tests/sanitizers/run.sh [address|thread]...
# Runs the parsers and the planner under AddressSanitizer and UBSan, and whole loads under
# ThreadSanitizer. Needs the .venv of tests/run.sh, whose torch writes the test files.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
(($# > 0)) || set -- address thread
# shellcheck source=tests/sanitizers/build.sh
source tests/sanitizers/build.sh

status=0
for kind in "$@"; do
  build=build-$kind
  configure_sanitized "$build" "${kind/address/address,undefined}" -O0
  cmake --build "$build" --parallel "$(nproc)" --target tests/sanitizers/all
  [[ $kind == thread ]] || .venv/bin/python tests/fuzz/seeds.py "$build/seeds"
  sanitized ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure --no-tests=error \
    --timeout 600 || status=1
done
exit "$status"
