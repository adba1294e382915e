#include "cli/heap.h"

#include <malloc.h>
#include <unistd.h>

#include "device/host_memory.h"

namespace tpload {

void use_huge_pages_for_heap() {
  constexpr int kReserved = 256 * kMiB;
  constexpr int kUsualPad = 128 * kKiB;
  constexpr int kLargestFromHeap = 32 * kMiB;
  mallopt(M_MMAP_THRESHOLD, kLargestFromHeap);
  mallopt(M_TRIM_THRESHOLD, 2 * kReserved);
  // The heap grows by its pad when a request does not fit. Untouched pages take no memory.
  mallopt(M_TOP_PAD, kReserved);
  auto* const old_end = static_cast<std::byte*>(sbrk(0));
  void* volatile block = malloc(kMiB);
  free(block);
  mallopt(M_TOP_PAD, kUsualPad);
  prefer_huge_pages(old_end, static_cast<std::byte*>(sbrk(0)) - old_end);
}

}  // namespace tpload
