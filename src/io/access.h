#pragma once

#include <cstdint>

#include "io/file.h"

namespace tpload {

/// How a file's weights are best read.
enum class Access : std::uint8_t {
  cached,    ///< It is in memory: small reads cost little, and go straight to their tensors.
  direct,    ///< Large reads past the page cache, many at once.
  buffered,  ///< Large reads through the page cache, many at once: for network file systems.
};

/// Judges by the file system, and by samples of the page cache.
Access probe_access(const File& file);

}  // namespace tpload
