#!/usr/bin/env bash
# usage: tests/fuzz/run.sh [SECONDS [FUZZER...]]
# Fuzzes each parser for SECONDS of CPU time, 600 by default. Needs clang with libFuzzer, and the
# libraries and .venv of tests/run.sh. Corpora, logs and failing inputs stay in build-fuzz/.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
seconds=${1:-600}
fuzzers=("${@:2}")
((${#fuzzers[@]} > 0)) || fuzzers=(safetensors pickle torch_save json settings folder offers remote)

# shellcheck source=tests/sanitizers/build.sh
source tests/sanitizers/build.sh
version=
if has_quick_compiler; then version=-22; fi
# clang warns of calls inside g++ 12's own headers.
CC=clang$version CXX=clang++$version configure_sanitized build-fuzz \
  fuzzer-no-link,address,undefined "-O1 -Wno-deprecated-declarations"
cmake --build build-fuzz --parallel "$(nproc)" --target "${fuzzers[@]/#/fuzz_}"
.venv/bin/python tests/fuzz/seeds.py build-fuzz/corpus

# libFuzzer counts wall time, so on a busy machine it is started again for the rest.
fuzz() {
  local name=$1 left=$seconds log=build-fuzz/$1.log used
  local TIMEFORMAT='%0U + %0S'
  : >"$log"
  while ((left > 0)); do
    used=$({ time sanitized "build-fuzz/fuzz_$name" "build-fuzz/corpus/$name" \
      -max_total_time="$left" -max_len=8192 -timeout=120 -malloc_limit_mb=256 \
      -entropic_scale_per_exec_time=1 -artifact_prefix="build-fuzz/$name-" \
      >>"$log" 2>&1; } 2>&1) || return
    left=$((left - (used > 0 ? used : 1)))
  done
  echo "fuzz: $name: no finding in $((seconds - left)) s of CPU time"
}

status=0
for name in "${fuzzers[@]}"; do
  fuzz "$name" || {
    tail -n 60 "build-fuzz/$name.log" >&2
    echo "fuzz: $name: FAILED" >&2
    status=1
  }
done
exit "$status"
