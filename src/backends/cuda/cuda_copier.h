#pragma once

#include "backends/cuda/handles.h"

namespace tpload {

/// Uploads run on one stream and kernels on the other, so that neither waits for the other's last
/// batch.
struct GpuStreams {
  explicit GpuStreams(int index) : device(index), transfers(index), placing(index) {}

  int device;
  Stream transfers;
  Stream placing;
};

/// A batch is one launch of the kernel. The elements of a strided copy or a cast are aligned to
/// their width.
std::unique_ptr<Copier> make_cuda_copier(Device& device, const GpuStreams& streams,
                                         int64_t most_copies);

/// Queues a launch that copies nothing, and so loads the kernel.
void load_copy_kernel(const GpuStreams& streams);

}  // namespace tpload
