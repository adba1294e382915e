#include "python/caller.h"

#include "pipeline/hardware/gpu_link.h"
#include "python/calls.h"

namespace tpload {
namespace {

nb::object gpu_function(const char* name) { return nb::module_::import_("tpload._gpu").attr(name); }

class PythonAllocator final : public GpuAllocator {
 public:
  std::optional<std::vector<Allocation>> allocate(int gpu,
                                                  std::span<const TensorType> tensors) override {
    return in_python([&]() -> std::optional<std::vector<Allocation>> {
      nb::list types;
      for (const auto& [dtype, shape] : tensors)
        types.append(nb::make_tuple(info(dtype).name, std::vector(shape.begin(), shape.end())));
      const nb::object made = gpu_function("allocate")(gpu, types);
      if (made.is_none()) return std::nullopt;
      std::vector<Allocation> allocations;
      allocations.reserve(tensors.size());
      for (const nb::handle tensor : made) {
        allocations.push_back(
            {reinterpret_cast<std::byte*>(nb::cast<std::uintptr_t>(tensor.attr("data_ptr")())),
             share(nb::borrow(tensor))});
      }
      return allocations;
    });
  }

  Cache cache(int gpu) override {
    const auto [idle_bytes, splits_blocks] =
        in_python([&] { return nb::cast<std::pair<int64_t, bool>>(gpu_function("cache")(gpu)); });
    return {idle_bytes, splits_blocks};
  }

  void* current_stream(int gpu) override {
    return reinterpret_cast<void*>(
        in_python([&] { return nb::cast<std::uintptr_t>(gpu_function("current_stream")(gpu)); }));
  }
};

}  // namespace

Caller python_caller() {
  static PythonAllocator allocator;
  return {&allocator,
          in_python([] { return nb::cast<std::optional<int>>(gpu_function("current_gpu")()); }),
          &process_nccl_keeper()};
}

}  // namespace tpload
