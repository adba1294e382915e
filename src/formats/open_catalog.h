#pragma once

#include "formats/catalog.h"
#include "io/storage.h"

namespace tpload {

/// `checkpoint` itself if that exists here; else, for a model id such as "org/name@revision", its
/// snapshot in the local Hugging Face cache, if there is one.
std::string resolve_checkpoint_path(const std::string& checkpoint);

/// Detects the format of a folder, a file or an index, and reads its headers.
Catalog open_catalog(Storage& storage, const std::string& path);

}  // namespace tpload
