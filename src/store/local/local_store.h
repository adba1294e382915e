#pragma once

#include "store/store.h"

namespace tpload {

/// The files of this host's file systems, network ones included.
std::shared_ptr<const Store> make_local_store();

/// How one of them is best read, judged by its file system and by samples of the page cache.
Access probe_access(const File& file, int descriptor);

}  // namespace tpload
