#pragma once

#include <map>

#include "device/device.h"
#include "engine/target.h"
#include "schedule/plan.h"
#include "store/memory_file.h"

namespace tpload {

/// What takes the place of a round's reads when their bytes are on the device already.
struct Gathering {
  Gathering(const Round& round, const MemoryFile& source, std::span<const Target> targets,
            std::byte* outbox);

  std::vector<Copy> copies;  ///< To the rank's own tensors, and to the outbox.

  /// Messages that leave straight from the source, by the offset that they would have had.
  std::map<int64_t, std::byte*> lent;

  int64_t bytes = 0;
};

}  // namespace tpload
