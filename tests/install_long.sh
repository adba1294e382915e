#!/usr/bin/env bash
# Installs what only the long tests need. Without one of these, its tests skip and say so.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=launch/apt.sh
source launch/apt.sh
PATH=$PATH:/usr/sbin:/sbin

has_libfuzzer() {
  echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
    clang -x c -fsanitize=fuzzer -o /dev/null - &>/dev/null
}

try_to_install() {
  if ! can_use_apt || ! apt_install "$@"; then echo "setup: going on without $*"; fi
}

# The test runs daemons of its own, so those that the packages start are stopped for good.
install_slurm() {
  local service services=(slurmd slurmctld)
  has_program munged || services+=(munge)
  try_to_install slurm-client "${services[@]}"
  for service in "${services[@]}"; do
    systemctl disable --now "$service" &>/dev/null || service "$service" stop &>/dev/null || true
  done
}

has_program ip || try_to_install iproute2
has_program clang++ || try_to_install clang
has_libfuzzer || try_to_install libclang-rt-dev
# The test cluster needs root, and a machine that already has a Slurm is left as it is.
if ((EUID == 0)) && ! has_program sbatch && ! has_program slurmd; then install_slurm; fi
