# shellcheck shell=bash

# usage: configure_sanitized FOLDER SANITIZERS OPTIMISATION
configure_sanitized() {
  cmake -S . -B "$1" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Sanitized \
    -DTPLOAD_SANITIZE="$2" -DCMAKE_CXX_FLAGS="$3 -g1" -DCMAKE_UNITY_BUILD=ON \
    -DTPLOAD_BUILD_TESTS=ON -DTPLOAD_WITH_{TORCH,MPI,CUDA}=OFF
}

# Older sanitizers cannot start under a newer kernel's address randomisation. A container may
# forbid turning that off.
sanitized() {
  if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi
}
