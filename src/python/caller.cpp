#include "python/caller.h"

#include <pybind11/stl.h>

#include "pipeline/hardware/gpu_link.h"
#include "python/calls.h"

namespace tpload {
namespace {

py::object gpu_function(const char* name) { return py::module_::import("tpload._gpu").attr(name); }

class PythonAllocator final : public GpuAllocator {
 public:
  std::optional<std::vector<Allocation>> allocate(int gpu,
                                                  std::span<const TensorType> tensors) override {
    return in_python([&]() -> std::optional<std::vector<Allocation>> {
      py::list types;
      for (const auto& [dtype, shape] : tensors)
        types.append(py::make_tuple(info(dtype).name, std::vector(shape.begin(), shape.end())));
      const py::object made = gpu_function("allocate")(gpu, types);
      if (made.is_none()) return std::nullopt;
      std::vector<Allocation> allocations;
      allocations.reserve(tensors.size());
      for (const py::handle tensor : made) {
        allocations.push_back(
            {reinterpret_cast<std::byte*>(tensor.attr("data_ptr")().cast<std::uintptr_t>()),
             share(py::reinterpret_borrow<py::object>(tensor))});
      }
      return allocations;
    });
  }

  Cache cache(int gpu) override {
    const auto [idle_bytes, splits_blocks] =
        in_python([&] { return gpu_function("cache")(gpu).cast<std::pair<int64_t, bool>>(); });
    return {idle_bytes, splits_blocks};
  }

  void* current_stream(int gpu) override {
    return reinterpret_cast<void*>(
        in_python([&] { return gpu_function("current_stream")(gpu).cast<std::uintptr_t>(); }));
  }
};

/// Never destroyed: by then CUDA may have shut down.
NcclKeeper& nccl_keeper() {
  static auto* const keeper = new NcclKeeper;
  return *keeper;
}

}  // namespace

Caller python_caller() {
  static PythonAllocator allocator;
  return {&allocator,
          in_python([] { return gpu_function("current_gpu")().cast<std::optional<int>>(); }),
          &nccl_keeper()};
}

void drop_kept_nccl() { nccl_keeper().swap({}); }

}  // namespace tpload
