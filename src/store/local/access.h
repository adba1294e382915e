#pragma once

#include "store/store.h"

namespace tpload {

/// Judges by the file system, and by samples of the page cache.
Access probe_access(const File& file, int descriptor);

}  // namespace tpload
