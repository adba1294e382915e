# shellcheck shell=bash

# It instruments the code in half the time that g++ takes. Debian has its runtime as a package apart.
has_quick_compiler() {
  clang++-22 -fsanitize=address -x c++ - -o /dev/null <<<'int main() {}' 2>/dev/null
}

# usage: configure_sanitized FOLDER SANITIZERS OPTIMISATION
configure_sanitized() {
  cmake -S . -B "$1" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Sanitized \
    -DTPLOAD_SANITIZE="$2" -DCMAKE_CXX_FLAGS="$3 -g1" -DCMAKE_UNITY_BUILD=ON \
    -DTPLOAD_LARGE_UNITS=ON -DTPLOAD_BUILD_TESTS=ON -DTPLOAD_WITH_{TORCH,MPI,CUDA,HTTP}=OFF
}

# Older sanitizers cannot start under a newer kernel's address randomisation. A container may
# forbid turning that off.
sanitized() {
  if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi
}
