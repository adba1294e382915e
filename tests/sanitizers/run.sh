#!/usr/bin/env bash
# usage: tests/sanitizers/run.sh [--build-only] [address|thread]...
# Runs tests/unit and the fuzzers' seeds under AddressSanitizer and UBSan, and whole loads and saves
# under ThreadSanitizer. Running needs the .venv of tests/run.sh, whose torch writes the seeds.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
build_only=false
if [[ ${1:-} == --build-only ]]; then build_only=true && shift; fi
(($# > 0)) || set -- address thread
# shellcheck source=tests/sanitizers/build.sh
source tests/sanitizers/build.sh
if [[ ! -v CXX ]] && has_quick_compiler; then export CC=clang-22 CXX=clang++-22; fi

status=0
for kind in "$@"; do
  build=build-$kind
  # clang warns of calls inside g++ 12's own headers.
  configure_sanitized "$build" "${kind/address/address,undefined}" "-O0 -Wno-deprecated-declarations"
  cmake --build "$build" --parallel "$(nproc)" --target tests/sanitizers/all
  if $build_only; then continue; fi
  [[ $kind == thread ]] || .venv/bin/python tests/fuzz/seeds.py "$build/seeds"
  sanitized ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure --no-tests=error \
    --timeout 600 || status=1
done
exit "$status"
