#!/usr/bin/env bash
# Sets up and runs all tests. --long adds the slow ones; other arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
if [[ " $* " == *" --long "* ]]; then tests/install_long.sh; fi
launch/setup.sh --tests

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
# Each test starts several ranks, so more workers than this only compete for cores and memory.
workers=$(($(nproc) < 8 ? $(nproc) : 8))

failed=()
ctest --test-dir build --parallel "$workers" --output-on-failure --no-tests=error || failed+=(ctest)
.venv/bin/python -m pytest --numprocesses "$workers" "$@" || failed+=(pytest)

if ((${#failed[@]} > 0)); then
  echo "tests: FAILED: ${failed[*]}" >&2
  exit 1
fi
echo "tests: ctest and pytest passed"
