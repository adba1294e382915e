#include <array>
#include <cstdio>

#include "backends/cuda/cuda_device.h"
#include "backends/cuda/gpu_memory.h"
#include "backends/cuda/handles.h"
#include "backends/cuda/nccl/nccl_transport.h"
#include "core/errors.h"
#include "job/gpu_runtime.h"

namespace tpload {
namespace {

/// As nvidia-smi prints it.
std::string format_uuid(const cudaUUID_t& uuid) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    const auto byte = static_cast<unsigned char>(uuid.bytes[i]);
    text += {kDigits[byte / 16], kDigits[byte % 16]};
  }
  return text;
}

std::string format_bus_id(const cudaDeviceProp& properties) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%04x:%02x:%02x.0", properties.pciDomainID,
                properties.pciBusID, properties.pciDeviceID);
  return text.data();
}

GpuAllocator& or_plain(GpuAllocator* allocator) {
  return allocator != nullptr ? *allocator : plain_allocator();
}

class CudaGpuRuntime final : public GpuRuntime {
 public:
  std::string cuda_version() const override {
    int version = 0;
    check_cuda(cudaRuntimeGetVersion(&version), "cudaRuntimeGetVersion");
    return cat(version / 1000, ".", version % 1000 / 10);
  }

  std::string nccl_version() const override { return loaded_nccl_version(); }

  int device_count() override {
    int count = 0;
    check_cuda(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
    return count;
  }

  GpuInfo describe(int index) override {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, existing(index)), "cudaGetDeviceProperties");
    return {properties.name, format_uuid(properties.uuid), format_bus_id(properties)};
  }

  std::shared_future<void> wake(int index) override {
    // If it fails, so will the next call that needs the context, and that one says why.
    return std::async(std::launch::async, [device = existing(index)] { cudaSetDevice(device); });
  }

  int64_t free_bytes(int index, GpuAllocator* allocator) override {
    return free_gpu_bytes(existing(index), or_plain(allocator));
  }

  std::unique_ptr<Device> open(int index, GpuAllocator* allocator, void* caller_stream) override {
    return make_cuda_device(existing(index), or_plain(allocator),
                            static_cast<cudaStream_t>(caller_stream));
  }

  std::string new_nccl_id() override { return make_nccl_id(); }

  std::unique_ptr<Transport> connect(int index, const std::string& id, int rank,
                                     int size) override {
    return connect_nccl(existing(index), id, rank, size);
  }

  std::unique_ptr<Transport> borrow(int index, void* communicator, int rank, int size) override {
    return borrow_nccl(existing(index), communicator, rank, size);
  }

 private:
  int existing(int index) {
    const int count = device_count();
    if (index < 0 || index >= count) {
      throw refusal("there is no cuda:", index, ": this process sees ", counted(count, "GPU"),
                    "; check CUDA_VISIBLE_DEVICES");
    }
    return index;
  }
};

}  // namespace
}  // namespace tpload

tpload::GpuRuntime* tpload_gpu_runtime() {
  static tpload::CudaGpuRuntime runtime;
  return &runtime;
}
