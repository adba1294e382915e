#include "job/runtimes.h"

#include <dlfcn.h>

#include "core/errors.h"
#include "job/launcher.h"

namespace tpload {
namespace {

/// Null if there is no such library. Throws if there is one, and it cannot be loaded.
void* open_plugin(const std::string& name, int flags) {
  if (void* library = dlopen(name.c_str(), flags)) return library;
  const std::string cause = dlerror();
  if (cause.starts_with(name + ": cannot open shared object file")) return nullptr;
  throw failure("cannot load ", name, ": ", cause,
                "; load the modules that tpload was built with, or rebuild it");
}

template <class Function>
Function* find_function(void* library, const char* name) {
  void* address = dlsym(library, name);
  if (address == nullptr) throw failure("a library lacks ", name, "; rebuild tpload");
  return reinterpret_cast<Function*>(address);
}

/// Asks the driver itself, which costs far less than loading LibTorch to ask.
std::string why_no_gpu() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) return "no NVIDIA driver is installed";
  if (const int status = find_function<int(unsigned)>(driver, "cuInit")(0); status != 0) {
    return cat("the NVIDIA driver offers none (cuInit gave ", status,
               "); check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  int count = 0;
  find_function<int(int*)>(driver, "cuDeviceGetCount")(&count);
  return count > 0 ? ""
                   : "the NVIDIA driver offers none; check nvidia-smi and CUDA_VISIBLE_DEVICES";
}

}  // namespace

MpiRuntime& load_mpi_runtime() {
  // Open MPI's own plug-ins expect its symbols to be global.
  void* library = open_plugin("libtpload_mpi.so", RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr)
    throw refusal("this tpload was built without MPI; rebuild with -DTPLOAD_WITH_MPI=ON");
  return *find_function<MpiRuntime*()>(library, "tpload_mpi_runtime")();
}

GpuSupport find_gpu_support() {
  if (std::string why_not = why_no_gpu(); !why_not.empty()) return {nullptr, std::move(why_not)};
  void* library = open_plugin("libtpload_cuda.so", RTLD_LAZY);
  if (library == nullptr) {
    return {
        nullptr,
        "this build is CPU-only; install the CUDA toolkit and rebuild with -DTPLOAD_WITH_CUDA=ON",
        true};
  }
  return {find_function<GpuRuntime*()>(library, "tpload_gpu_runtime")(), "", true};
}

std::unique_ptr<Peers> connect_launched_ranks(double timeout_seconds) {
  const Launcher launcher = detect_launcher();
  if (launcher.size == 1) return nullptr;
  const auto apart = [&](int mpi_size) {
    return refusal(
        "the launcher started ", launcher.size, " tasks, but MPI sees ", mpi_size, "; ",
        launcher.kind == Launcher::Kind::torchrun
            ? "torchrun starts no MPI, so use mpirun or srun"
            : "start them with `srun --mpi=pmix`, or with the mpirun that tpload was built for");
  };
  if (!launcher.offers_mpi()) throw apart(1);
  std::unique_ptr<Peers> peers = load_mpi_runtime().connect_world(timeout_seconds);
  if (peers->size() != launcher.size) {
    peers->close();
    throw apart(peers->size());
  }
  return peers;
}

}  // namespace tpload
