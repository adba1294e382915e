#pragma once

#include <tpload/report.h>

#include "operations/save/save.h"
#include "pipeline/fitting/fitting.h"

namespace tpload {

class Pipeline;

/// One tensor of a load, which outlives the call.
struct OwnedTensor {
  std::vector<std::string> names;  ///< More than one for a tie.
  TensorType type;
  Allocation allocation;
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

/// Of one with a recipient that has run.
Filled filled_by(Pipeline& pipeline);

/// Loads, saves if there is a `folder`, and lets the tensors go.
LoadSummary load_and_save(Job& job, const std::string& path, const Options& options,
                          const std::string& folder, bool force);

}  // namespace tpload
