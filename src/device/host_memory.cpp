#include "device/host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include "core/byte_size.h"
#include "core/errors.h"

namespace tpload {
namespace {

constexpr int64_t kHugePage = 2 * kMiB;

/// What torch gives its own CPU tensors.
constexpr int64_t kTensorAlignment = 64;

void release_whole_pages(std::byte* block, int64_t bytes) {
  static const int64_t page = sysconf(_SC_PAGESIZE);
  const auto address = reinterpret_cast<std::intptr_t>(block);
  const int64_t begin = round_up(address, page) - address;
  const int64_t end = round_down(address + bytes, page) - address;
  if (begin < end) madvise(block + begin, end - begin, MADV_DONTNEED);
}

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
    // Without huge pages it is only slower.
    madvise(start, round_down(bytes, kHugePage), MADV_HUGEPAGE);
  }
  return {start, [mapping, length](std::byte*) { munmap(mapping, length); }};
}

std::vector<Buffer> allocate_host_blocks(const std::vector<int64_t>& sizes) {
  int64_t total = 0;
  for (const int64_t bytes : sizes) total = checked_add(total, round_up(bytes, kTensorAlignment));
  const Buffer arena = map_host_memory(total);
  std::vector<Buffer> blocks;
  blocks.reserve(sizes.size());
  std::byte* next = arena.get();
  for (const int64_t bytes : sizes) {
    blocks.emplace_back(next,
                        [arena, bytes](std::byte* block) { release_whole_pages(block, bytes); });
    next += round_up(bytes, kTensorAlignment);
  }
  return blocks;
}

}  // namespace tpload
