#pragma once

#include <cstddef>

namespace tpload {

/// The descriptors that one holder of many files may take: a quarter of those that the process can
/// still open, and at least 2. The limit is not raised, since it is the caller's.
std::size_t descriptor_share();

inline constexpr const char* kRaiseOpenFileLimit = "; raise the limit on open files (ulimit -n)";

}  // namespace tpload
