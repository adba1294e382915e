#include <set>
#include <vector>

#include "backends/cuda/copy_launch.h"
#include "memory.h"
#include "streams.h"

namespace tpload {
namespace {

using namespace stand_in;

/// One side of an entry, moved to where its bytes really are. A GPU would fault on an access that
/// is not aligned, and the host may not.
std::byte* reachable(const TableEntry& entry, const std::byte* address, int64_t CopyAxis::*stride,
                     DType dtype) {
  const int64_t element = entry.element_bytes > 0 ? entry.element_bytes : width(dtype);
  const int64_t alignment = entry.in_vectors ? kVectorBytes : element;
  auto bits = reinterpret_cast<std::intptr_t>(address);
  int64_t span = element;
  for (int i = 0; i < entry.loops.count; ++i) {
    const CopyAxis& axis = entry.loops.axes[i];
    span += (axis.extent - 1) * axis.*stride;
    const bool is_row_of_vectors = entry.in_vectors && i + 1 == entry.loops.count;
    if (is_row_of_vectors && axis.*stride != element) misuse("a kernel's vectors have gaps");
    if (!is_row_of_vectors) bits |= axis.*stride;
  }
  if (bits % alignment != 0) misuse("a kernel was given misaligned elements");
  return device_region(address, span).bytes().data();
}

/// A grid has no order, so the stand-in takes the less obvious one.
void run_grid(CopyTable table, const Region& stored) {
  const auto* first = reinterpret_cast<const TableEntry*>(stored.bytes().data());
  std::vector<TableEntry> entries(first, first + table.count);
  for (TableEntry& entry : entries) {
    entry.from = reachable(entry, entry.from, &CopyAxis::from_stride, entry.from_dtype);
    entry.to = reachable(entry, entry.to, &CopyAxis::to_stride, entry.to_dtype);
  }
  table.entries = entries.data();
  table.overflowed =
      reinterpret_cast<bool*>(device_region(table.overflowed, table.count).bytes().data());
  for (int block = table.blocks - 1; block >= 0; --block) {
    for (int thread = kCopyThreads - 1; thread >= 0; --thread)
      run_copy_thread(table, block, thread);
  }
}

}  // namespace

cudaError_t launch_copies(const CopyTable& table, cudaStream_t stream) {
  const auto lock = lock_gpus();
  static std::set<int> loaded;
  if (loaded.insert(current_device()).second)
    require_no_nccl_group(current_device(), "the kernel first ran");
  if (table.blocks < 1) misuse("a kernel was launched with no blocks");
  ++tally().launches;
  CUstream_st& queue = usable_stream(stream);
  if (table.count == 0) {
    queue.push([table] {
      run_copy_thread(table, 0, 0);
      return true;
    });
    return cudaSuccess;
  }
  queue.push(
      [table, stored = device_region(table.entries, table.count * int64_t{sizeof(TableEntry)})] {
        run_grid(table, stored);
        return true;
      });
  return cudaSuccess;
}

}  // namespace tpload
