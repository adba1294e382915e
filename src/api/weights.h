#pragma once

#include <tpload/report.h>

#include "api/fitting.h"
#include "load/caller.h"

namespace tpload {

/// What a rank's tensors are slices of: all that saving them needs, without the source's weights.
struct Origin {
  Checkpoint checkpoint;
  Placement placement;
  int rank = 0;
  int gpu = -1;                   ///< The rank's own, to which a caller's stream belongs.
  std::vector<std::size_t> held;  ///< Into the checkpoint's tensors.
  bool checked = false;           ///< Whether the load compared the source with its digests.
};

/// One tensor of a load, which outlives the call.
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

struct Filled {
  Report report;
  Fitting::Fillings fillings;
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
  DeviceMap device_map;  ///< Empty unless one was asked for.
};

/// What a load that hands over no tensors has to tell.
struct LoadSummary {
  Report report;
  Mesh mesh;
  int saved_tp = 1;
  int64_t tensors = 0;
  std::optional<DType> dtype;
};

// All are collective, and are called inside `Job::run`.

Loaded load_weights(Job& job, const std::string& path, const Options& options,
                    const Caller& caller);

Filled fill_recipient(Job& job, const std::string& path, const Options& options,
                      const Recipient& recipient, const Caller& caller);

/// Loads, saves if there is a `folder`, and lets the tensors go.
LoadSummary load_and_save(Job& job, const std::string& path, const Options& options,
                          const std::string& folder, bool force);

/// `tensors` are those of the load, by name, with any values; each is contiguous.
void save_weights(Job& job, const Origin& origin, const std::vector<Slot>& tensors,
                  const std::string& path, const Options& options, bool force,
                  const Caller& caller);

}  // namespace tpload
