#!/usr/bin/env bash
# Installs what only the long tests need. Without one of these, its tests skip and say so.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=launch/apt.sh
source launch/apt.sh
PATH=$PATH:/usr/sbin:/sbin
oldest=${XDG_CACHE_HOME:-$HOME/.cache}/tpload/oldest
vllm=${XDG_CACHE_HOME:-$HOME/.cache}/tpload/vllm
vllm_version=0.36.0
sglang=${XDG_CACHE_HOME:-$HOME/.cache}/tpload/sglang
sglang_version=1.0.1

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

python_3_12() {
  local candidate
  for candidate in python3.12 "$(pyenv prefix 3.12 2>/dev/null)/bin/python3.12"; do
    if "$candidate" -c 'import ensurepip' 2>/dev/null; then echo "$candidate" && return; fi
  done
  return 1
}

# What a bare GPU machine has. It takes gigabytes, so all checkouts share it.
install_oldest_torch() {
  local python large
  if ! "$oldest/bin/python" -c 'import pip' 2>/dev/null; then
    python_3_12 >/dev/null || try_to_install python3.12-venv python3.12-dev
    python=$(python_3_12) && "$python" -m venv --clear "$oldest" || return
  fi
  echo "setup: installing the oldest torch into $oldest, unless it is there (several gigabytes)"
  mapfile -t large < <(awk '$1 == "pip" && $4 == "large" { print $2 }' launch/dependencies.txt)
  "$oldest/bin/python" -m pip install --quiet --disable-pip-version-check \
    --requirement tests/kit/oldest.txt "${large[@]}"
}

# An engine pins its own torch, so it has an environment to itself.
make_environment() {
  local python=python3
  if [[ -x .venv/bin/python ]]; then python=.venv/bin/python; fi
  "$python" -m venv --clear "$1"
}

install_into() {
  local pip=("$1/bin/python" -m pip install --quiet --disable-pip-version-check)
  # uv is many times quicker, but does not read pip's settings.
  local uv=("$1/bin/uv" pip install --quiet --python "$1/bin/python")
  { "${pip[@]}" uv && "${uv[@]}" "${@:2}"; } || "${pip[@]}" "${@:2}"
}

install_vllm() {
  if compgen -G "$vllm/lib/*/site-packages/vllm-$vllm_version.dist-info" >/dev/null; then return; fi
  echo "setup: installing vLLM $vllm_version into $vllm (9 GB)"
  make_environment "$vllm" && install_into "$vllm" "vllm==$vllm_version"
}

# Without its GPU kernels and their compilers, which take gigabytes and which no test can call.
install_sglang() {
  local kernels='sgl|tml-|flashinfer|humming|nvshmem4py|nvidia-(cutlass|mathdx)|quack|tilelang'
  if [[ -e $sglang/installed-$sglang_version ]]; then return; fi
  echo "setup: installing SGLang $sglang_version into $sglang (7 GB)"
  make_environment "$sglang" && install_into "$sglang" --no-deps "sglang==$sglang_version" || return
  sed -n 's/^Requires-Dist: //p' "$sglang"/lib/*/site-packages/sglang-*.dist-info/METADATA |
    grep -vE "extra ==|^($kernels|cuda-toolkit)" >"$sglang/requirements.txt" || return
  install_into "$sglang" --requirement "$sglang/requirements.txt" &&
    touch "$sglang/installed-$sglang_version"
}

# Here, so that the rehearsal needs no network at all. Without a kit it fails.
pack_kit() {
  rm -rf build-kit
  local pack=(env "PATH=$oldest/bin:$PATH" bench/gpu.sh pack build-kit)
  # apt's lists may be stale or missing; with no package, apt_install only updates them.
  "${pack[@]}" || { can_use_apt && apt_install && "${pack[@]}"; } || echo "setup: no kit was packed"
}

has_program ip || try_to_install iproute2
has_program clang++ || try_to_install clang
has_libfuzzer || try_to_install libclang-rt-dev
# The test cluster needs root, and a machine that already has a Slurm is left as it is.
if ((EUID == 0)) && ! has_program sbatch && ! has_program slurmd; then install_slurm; fi
install_vllm || echo "setup: going on without vLLM"
install_sglang || echo "setup: going on without SGLang"
if has_program nvcc && has_program apt-get; then
  if install_oldest_torch; then pack_kit; else echo "setup: going on without torch 2.11"; fi
fi
