#pragma once

#include "formats/catalog.h"
#include "store/storage.h"

namespace tpload {

/// Detects the format of a folder, a file or an index, and reads its headers.
Catalog open_catalog(Storage& storage, const std::string& path);

}  // namespace tpload
