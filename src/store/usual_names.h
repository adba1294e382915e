#pragma once

#include <functional>

#include "store/store.h"

namespace tpload {

/// What a folder that cannot be listed holds of the names that checkpoints usually have. `exists`
/// is given whole paths, on many threads. The entry is missing, with no cause, if none is there.
Entry find_usual_names(const std::string& folder,
                       const std::function<bool(const std::string&)>& exists);

}  // namespace tpload
