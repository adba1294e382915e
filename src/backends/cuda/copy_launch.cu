#include "backends/cuda/copy_launch.h"

namespace tpload {
namespace {

__global__ void __launch_bounds__(kCopyThreads) copy_and_cast(const CopyTable table) {
  run_copy_thread(table, static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x));
}

}  // namespace

cudaError_t launch_copies(const CopyTable& table, cudaStream_t stream) {
  copy_and_cast<<<table.blocks, kCopyThreads, 0, stream>>>(table);
  return cudaGetLastError();
}

}  // namespace tpload
