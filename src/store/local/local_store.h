#pragma once

#include "store/store.h"

namespace tpload {

/// The files of this host's file systems, network ones included.
std::shared_ptr<const Store> make_local_store();

}  // namespace tpload
