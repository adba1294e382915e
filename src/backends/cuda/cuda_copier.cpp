#include "backends/cuda/cuda_copier.h"

#include "backends/cuda/copy_launch.h"
#include "core/errors.h"
#include "device/cast.h"
#include "device/copy.h"

namespace tpload {
namespace {

/// Its `first_block` is left to the caller.
TableEntry entry_for(const Copy& copy, int device) {
  TableEntry entry{.from = copy.from.data(),
                   .to = copy.to.data(),
                   .loops = {copy.from.view, copy.to.view},
                   .from_dtype = copy.from.view.dtype,
                   .to_dtype = copy.to.view.dtype};
  // Whatever divides these also divides the address of every row.
  auto from_rows = reinterpret_cast<std::intptr_t>(entry.from);
  auto to_rows = reinterpret_cast<std::intptr_t>(entry.to);
  int64_t rows = 1;
  for (const CopyAxis& outer : std::span(entry.loops.axes).first(entry.loops.count - 1)) {
    from_rows |= outer.from_stride;
    to_rows |= outer.to_stride;
    rows *= outer.extent;
  }

  CopyAxis& row = entry.loops.axes[entry.loops.count - 1];
  int64_t from_width = width(entry.from_dtype);
  int64_t to_width = width(entry.to_dtype);
  const bool is_unbroken = row.from_stride == from_width && row.to_stride == to_width;
  const bool casts = entry.from_dtype != entry.to_dtype;
  if (is_unbroken && !casts) {
    // Mere bytes move in the widest words that fit.
    const int64_t bytes = row.extent * to_width;
    const int64_t bits = from_rows | to_rows | bytes | int64_t{sizeof(std::uint64_t)};
    from_width = to_width = bits & -bits;
    row = {bytes / to_width, to_width, to_width};
  }
  // A misaligned access would end every use of the GPU in this process.
  if ((from_rows | row.from_stride) % from_width != 0 ||
      (to_rows | row.to_stride) % to_width != 0) {
    throw failure("misaligned values on cuda:", device, "; a tensor's address and strides must be ",
                  "multiples of its element's size");
  }
  entry.element_bytes = casts ? 0 : static_cast<int>(to_width);
  entry.in_vectors = is_unbroken && (from_rows | to_rows) % kVectorBytes == 0;
  entry.packets_in_row =
      ceil_div(row.extent, entry.in_vectors ? kVectorBytes / std::min(from_width, to_width) : 1);
  entry.packets = rows * entry.packets_in_row;
  return entry;
}

void require_no_overflow(std::span<const Copy> copies, const std::byte* overflowed) {
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (overflowed[i] != std::byte{0} && copies[i].must_stay_finite != nullptr)
      throw overflow_error(*copies[i].must_stay_finite, copies[i].to.view.dtype);
  }
}

bool needs_check(const Copy& copy) {
  return copy.must_stay_finite != nullptr && can_overflow(copy.from.view.dtype, copy.to.view.dtype);
}

/// Both buffers hold the entries and then a flag for each. The flags come back behind those.
class CudaCopier final : public Copier {
 public:
  CudaCopier(Device& device, const GpuStreams& streams, int64_t most_copies)
      : streams_(streams),
        most_copies_(most_copies),
        pinned_(device.host_buffer(most_copies * kBytesPerCopy)),
        on_device_(device.device_buffer(most_copies * kBytesPerCopy)) {}

  PendingPtr run(std::span<const Passage> uploads, std::vector<Copy> copies) override {
    std::erase_if(copies, [](const Copy& copy) { return copy.to.view.bytes() == 0; });
    const CopyTable table = write_table(copies);
    streams_.transfers.copy(uploads, cudaMemcpyHostToDevice);
    if (copies.empty()) return streams_.transfers.mark();

    const auto* flags = reinterpret_cast<const std::byte*>(table.overflowed);
    const Passage upload{on_device_.get(), pinned_.get(), flags + table.count - on_device_.get()};
    streams_.transfers.copy({&upload, 1}, cudaMemcpyHostToDevice);
    streams_.placing.wait_for(Event(streams_.device, streams_.transfers.get()));
    const DeviceGuard guard(streams_.device);
    check_cuda(launch_copies(table, streams_.placing.get()), "launching the copy kernel");
    if (std::ranges::none_of(copies, needs_check)) return streams_.placing.mark();

    const Passage download{pinned_.get() + upload.bytes, flags, table.count};
    streams_.placing.copy({&download, 1}, cudaMemcpyDeviceToHost);
    return pending_until(
        [ended = streams_.placing.mark(), unchecked = std::move(copies), download]() mutable {
          if (!ended->done()) return false;
          require_no_overflow(unchecked, download.to);
          unchecked.clear();
          return true;
        });
  }

 private:
  static constexpr int64_t kBytesPerCopy = sizeof(TableEntry) + 2 * sizeof(bool);

  /// Into the pinned buffer; the result describes it as it will lie on the device.
  CopyTable write_table(std::span<const Copy> copies) {
    if (std::ssize(copies) > most_copies_)
      throw failure(copies.size(), " copies came for a table of ", most_copies_);
    auto* entry = reinterpret_cast<TableEntry*>(pinned_.get());
    int64_t blocks = 0;
    for (const Copy& copy : copies) {
      *entry = entry_for(copy, streams_.device);
      entry->first_block = blocks;
      blocks += ceil_div(entry->packets, kPacketsPerBlock);
      ++entry;
    }
    std::fill_n(reinterpret_cast<std::byte*>(entry), copies.size(), std::byte{0});
    return {reinterpret_cast<const TableEntry*>(on_device_.get()),
            reinterpret_cast<bool*>(on_device_.get() + copies.size() * sizeof(TableEntry)),
            static_cast<int>(copies.size()), static_cast<int>(blocks), fp64_rounds_once()};
  }

  const GpuStreams& streams_;
  int64_t most_copies_;
  Buffer pinned_;
  Buffer on_device_;
};

}  // namespace

std::unique_ptr<Copier> make_cuda_copier(Device& device, const GpuStreams& streams,
                                         int64_t most_copies) {
  return std::make_unique<CudaCopier>(device, streams, most_copies);
}

void load_copy_kernel(const GpuStreams& streams) {
  const DeviceGuard guard(streams.device);
  check_cuda(launch_copies({.blocks = 1}, streams.placing.get()), "launching the copy kernel");
}

}  // namespace tpload
