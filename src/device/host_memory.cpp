#include "device/host_memory.h"

#include <sys/mman.h>

#include <atomic>

#include "core/byte_size.h"
#include "core/errors.h"

namespace tpload {
namespace {

constexpr int64_t kHugePage = 2 * kMiB;

/// What torch gives its own CPU tensors.
constexpr int64_t kTensorAlignment = 64;

/// Gives each huge page back once all the blocks on it are freed. Releasing less would split the
/// page, at a cost of microseconds for every small tensor.
class Arena {
 public:
  explicit Arena(int64_t bytes)
      : bytes_(bytes), memory_(map_host_memory(bytes)), users_(bytes / kHugePage + 1) {}

  std::byte* take(Range block) {
    for (int64_t page = block.begin / kHugePage; page * kHugePage < block.end; ++page)
      ++users_[page];
    return memory_.get() + block.begin;
  }

  void release(Range block) {
    Range unused;
    for (int64_t page = block.begin / kHugePage; page * kHugePage < block.end; ++page) {
      if (--users_[page] > 0) continue;
      if (unused.size() == 0) unused.begin = page * kHugePage;
      unused.end = std::min((page + 1) * kHugePage, bytes_);
    }
    if (unused.size() > 0) madvise(memory_.get() + unused.begin, unused.size(), MADV_DONTNEED);
  }

 private:
  int64_t bytes_;
  Buffer memory_;
  std::vector<std::atomic<int>> users_;  ///< By huge page.
};

}  // namespace

Buffer map_host_memory(int64_t bytes) {
  const bool huge = bytes >= kHugePage;
  const int64_t length = std::max<int64_t>(bytes, 1) + (huge ? kHugePage : 0);
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    throw failure("cannot allocate ", format_byte_size(bytes), " of host memory: ", errno_text(),
                  "; use more ranks, or give the job more memory");
  }
  auto* start = static_cast<std::byte*>(mapping);
  if (huge) {
    const auto address = reinterpret_cast<std::intptr_t>(mapping);
    start += round_up(address, kHugePage) - address;
    // Without huge pages it is only slower. userfaultfd would save the kernel clearing them, but
    // gives small pages, and takes longer in all.
    madvise(start, round_down(bytes, kHugePage), MADV_HUGEPAGE);
  }
  return {start, [mapping, length](std::byte*) { munmap(mapping, length); }};
}

void prefer_huge_pages(std::byte* data, int64_t bytes) {
  const auto address = reinterpret_cast<std::intptr_t>(data);
  const int64_t lead = round_up(address, kHugePage) - address;
  if (bytes - lead >= kHugePage)
    madvise(data + lead, round_down(bytes - lead, kHugePage), MADV_HUGEPAGE);
}

std::vector<Buffer> allocate_host_blocks(const std::vector<int64_t>& sizes) {
  int64_t total = 0;
  for (const int64_t bytes : sizes) total = checked_add(total, round_up(bytes, kTensorAlignment));
  const auto arena = std::make_shared<Arena>(total);
  std::vector<Buffer> blocks;
  blocks.reserve(sizes.size());
  int64_t next = 0;
  for (const int64_t bytes : sizes) {
    const Range block{next, next + bytes};
    blocks.emplace_back(arena->take(block), [arena, block](std::byte*) { arena->release(block); });
    next += round_up(bytes, kTensorAlignment);
  }
  return blocks;
}

}  // namespace tpload
