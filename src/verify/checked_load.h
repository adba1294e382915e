#pragma once

#include "load/loader.h"

namespace tpload {

/// Collective. Runs `loader.load()`. Under `Options::verify` it then checks what is in memory
/// against what was read, and what was read against the checkpoint's digests, if it has any.
void load_and_check(Loader& loader);

}  // namespace tpload
