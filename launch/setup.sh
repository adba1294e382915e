#!/usr/bin/env bash
# Installs what is missing, makes .venv, and builds in build/. Safe to run again.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=launch/apt.sh
source launch/apt.sh

usage="usage: launch/setup.sh [--tests] [--system-only] [-DCMAKE_OPTION=VALUE ...]"
with_tests=false
system_only=false
cmake_options=()
for argument in "$@"; do
  case $argument in
    --tests) with_tests=true ;;
    --system-only) system_only=true ;;
    -D*) cmake_options+=("$argument") ;;
    -h | --help) echo "$usage" && exit 0 ;;
    *) echo "$usage" >&2 && exit 2 ;;
  esac
done

say() { echo "setup: $*"; }

pip_install() { .venv/bin/python -m pip install --quiet --disable-pip-version-check "$@"; }

# Prints each package of apt's or pip's that this set-up needs, and its last column.
dependencies_from() {
  local uses=(build)
  if $with_tests; then uses+=(tests); fi
  # Local loads do without these, so their absence never stops a user without root.
  if [[ $1 == apt ]] && can_use_apt; then uses+=(remote); fi
  awk -v from="$1" -v uses="${uses[*]}" \
    '$1 == from && index(uses, $3) { print $2, $4 }' launch/dependencies.txt
}

has_header() {
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" |
    "${CXX:-c++}" ${CONDA_PREFIX:+"-I$CONDA_PREFIX/include"} -x c++ -E - &>/dev/null
}

has_python_headers() {
  "$1" -c 'import os, sys, sysconfig
sys.exit(not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")))' 2>/dev/null
}

# Prints the folder that holds a torch new enough for us. Metadata, because importing takes seconds.
torch_folder() {
  "$1" -c 'import importlib.metadata, sys
torch = importlib.metadata.distribution("torch")
if tuple(int(part) for part in torch.version.split(".")[:2]) < (2, 11):
    sys.exit(1)
print(torch.locate_file(""))' 2>/dev/null
}

# An interpreter that already has torch saves a download of several gigabytes.
base_python() {
  local candidate
  for candidate in python3 python /usr/bin/python3; do
    if torch_folder "$candidate" >/dev/null; then echo "$candidate" && return; fi
  done
  echo python3
}

# Looks for the tools themselves, so that a site's modules or a conda environment count too.
install_system_packages() {
  local package header missing=()
  has_program "${CXX:-c++}" || missing+=(g++)
  has_program cmake || missing+=(cmake)
  has_program ninja || missing+=(ninja-build)
  has_program mpicxx || missing+=(libopenmpi-dev)
  has_program mpirun || missing+=(openmpi-bin)
  "$python" -c 'import ensurepip, venv' 2>/dev/null || missing+=(python3-venv)
  has_python_headers "$python" || missing+=(python3-dev)
  while read -r package header; do
    has_header "$header" || missing+=("$package")
  done < <(dependencies_from apt)
  # ccache only saves time, so its absence alone never stops a user without root.
  if ! has_program ccache && can_use_apt; then missing+=(ccache); fi

  if ((${#missing[@]} == 0)); then
    say "using the compiler, MPI and libraries that are already installed"
  elif can_use_apt; then
    apt_install "${missing[@]}"
  else
    cat >&2 <<END
setup: missing: ${missing[*]}
Installing them needs apt-get, and root or sudo. Two routes need neither:
  conda-forge:     conda env create -f environment.yml && conda activate tpload, then run this again
  a site's modules: load a compiler, CMake and MPI, then
                   cmake -S . -B build -DPython_EXECUTABLE=PYTHON_WITH_TORCH && cmake --build build
END
    exit 1
  fi
}

make_venv() {
  if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
    say "making .venv with $("$python" --version)"
    "$python" -m venv .venv
  fi
  local folder
  if folder=$(torch_folder .venv/bin/python); then
    say "using the torch in $folder"
  elif folder=$(torch_folder "$python") &&
    [[ $("$python" --version) == "$(.venv/bin/python --version)" ]]; then
    say "reusing the torch in $folder"
    # Unlike --system-site-packages, a .pth file also reaches a torch in another environment.
    echo "$folder" >"$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/torch.pth"
  else
    say "installing torch into .venv (several gigabytes)"
    pip_install 'torch>=2.11'
  fi

  local packages
  mapfile -t packages < <(dependencies_from pip | cut -d ' ' -f 1)
  say "installing into .venv whichever are missing of: ${packages[*]}"
  pip_install "${packages[@]}"
}

build() {
  local options=(-DCMAKE_UNITY_BUILD=ON "-DPython_EXECUTABLE=$PWD/.venv/bin/python")
  # A folder that is already configured cannot change its generator.
  [[ -f build/CMakeCache.txt ]] || options+=(-G Ninja)
  if has_program ccache; then options+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  if $with_tests; then options+=(-DTPLOAD_BUILD_TESTS=ON); fi
  say "building in build/"
  cmake -S . -B build "${options[@]}" "${cmake_options[@]}"
  cmake --build build --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
}

# Some formats' own writers; without one, its tests only skip. The dependencies of the first two are
# large and not needed.
install_format_writers() {
  local package
  for package in megatron-core fairscale; do
    pip_install --no-deps --no-build-isolation "$package" || say "going on without $package"
  done
  pip_install compressed-tensors nvidia-modelopt || say "going on without the quantisers"
}

# A real S3 server and a client for it, from conda-forge. All checkouts share them.
install_s3_programs() {
  local tool folder=${XDG_CACHE_HOME:-$HOME/.cache}/tpload/s3
  if [[ -x $folder/bin/weed && -x $folder/bin/s5cmd ]]; then return; fi
  for tool in micromamba mamba conda; do
    has_program "$tool" || continue
    say "installing SeaweedFS and s5cmd into $folder"
    "$tool" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
      seaweedfs s5cmd >/dev/null && return
  done
  say "going on without an S3 server, which takes micromamba, mamba or conda"
}

install_own_package() {
  say "installing the tpload package into .venv, with the binaries of build/"
  TPLOAD_BUILD_DIR=build pip_install --no-deps --no-build-isolation --force-reinstall .
}

python=$(base_python)
install_system_packages
if $system_only; then exit; fi
make_venv
build
if $with_tests; then
  install_format_writers
  install_s3_programs
  install_own_package
fi
say "ready: build/tpload"
