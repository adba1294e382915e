#pragma once

#include "api/slot.h"
#include "load/loader.h"

namespace tpload {

/// What a rank's tensors are slices of: all that saving them needs, without the source's weights.
struct Origin {
  Checkpoint checkpoint;
  Placement placement;
  int rank = 0;
  int gpu = -1;                   ///< The rank's own, to which a caller's stream belongs.
  std::vector<std::size_t> held;  ///< Into the checkpoint's tensors.
};

/// One tensor of a load, which outlives the Loader.
struct OwnedTensor {
  std::vector<std::string> names;  ///< More than one for a tie.
  TensorType type;
  Allocation allocation;
  int gpu = -1;
};

struct Loaded {
  std::vector<OwnedTensor> tensors;
  Report report;
  DeviceMap device_map;  ///< In a lone process a number is a GPU, as accelerate takes it.
  std::shared_ptr<const Origin> origin;
};

// Both are collective, and are called inside `Job::run`.

Loaded load_weights(Loader& loader);

/// `tensors` are those of the load, by name, with any values; each is contiguous.
void save_weights(Job& job, const Origin& origin, const std::vector<Slot>& tensors,
                  const std::string& path, const Options& options, bool force,
                  const Caller& caller);

}  // namespace tpload
