#include "meter.h"

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <new>

namespace tpload {
namespace {

thread_local Cost spent;
thread_local std::int64_t held = 0;
thread_local double started_at = 0;
thread_local bool paused = false;

double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

}  // namespace

void start_meter() {
  spent = {};
  held = 0;
  started_at = thread_seconds();
}

Cost read_meter() { return {thread_seconds() - started_at, spent.allocated, spent.peak}; }

Unmetered::Unmetered() { paused = true; }
Unmetered::~Unmetered() { paused = false; }

void count_memory(std::int64_t bytes) {
  if (paused) return;
  held += bytes;
  spent.allocated += std::max<std::int64_t>(bytes, 0);
  spent.peak = std::max(spent.peak, held);
}

}  // namespace tpload

// Inlined, these would look to the compiler like free() on memory from new.

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  void* memory = std::malloc(std::max<std::size_t>(bytes, 1));
  if (memory == nullptr) throw std::bad_alloc();
  tpload::count_memory(static_cast<std::int64_t>(malloc_usable_size(memory)));
  return memory;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  tpload::count_memory(-static_cast<std::int64_t>(malloc_usable_size(memory)));
  std::free(memory);
}

void operator delete(void* memory, std::size_t) noexcept { operator delete(memory); }
