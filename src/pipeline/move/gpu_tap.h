#pragma once

#include <mutex>

#include "device/device.h"

namespace tpload {

/// Lets reader threads read a GPU's memory, one at a time: for a source whose bytes must pass
/// through the host.
class GpuTap {
 public:
  explicit GpuTap(std::unique_ptr<Device> device);
  ~GpuTap();
  GpuTap(const GpuTap&) = delete;
  GpuTap& operator=(const GpuTap&) = delete;

  void read(std::span<const std::byte> from, std::byte* to);

 private:
  std::mutex mutex_;
  std::unique_ptr<Device> device_;
  Buffer pinned_;
};

}  // namespace tpload
