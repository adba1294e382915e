#pragma once

#include "store/store.h"

namespace tpload {

struct OpenFile {
  std::string path;
  int descriptor = -1;
  int64_t size = 0;
};

/// Judges by the file system, and by samples of the page cache.
Access probe_access(const OpenFile& file);

}  // namespace tpload
