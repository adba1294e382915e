#pragma once

#include <vector>

#include "core/arithmetic.h"

namespace tpload {

/// One bound on the host memory that this process can still get.
struct MemoryLimit {
  std::uint64_t id = 0;  ///< Equal for the processes of a host that are under the same bound.
  int64_t room = 0;      ///< Bytes. Cached files make way, so they count as free.
};

/// The machine's, then that of each cgroup around this process that has one.
std::vector<MemoryLimit> memory_limits();

/// The most memory that this process has held, in bytes.
int64_t peak_rss();

}  // namespace tpload
