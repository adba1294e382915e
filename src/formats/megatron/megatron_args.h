#pragma once

#include <string>
#include <tuple>

#include "formats/torch/pickle.h"

namespace tpload {

/// What a Megatron checkpoint says of the run that saved it. A size that it does not give is 0.
struct MegatronRun {
  int64_t iteration = 0;
  int64_t tp = 0;
  int64_t stages = 0;
  int64_t expert_ranks = 0;
  int64_t expert_tp = 0;
  int64_t layers = 0;
  int64_t experts = 0;
  bool tied = false;
  bool versioned = false;

  /// The model as the text of a config.json; empty if there are no `args`.
  std::string config;

  bool operator==(const MegatronRun&) const = default;
  auto fields() {
    return std::tie(iteration, tp, stages, expert_ranks, expert_tp, layers, experts, tied,
                    versioned, config);
  }
};

/// `saved` is the dict that holds `args`. Throws for a version whose QKV order is another.
MegatronRun read_megatron_run(const PyValue& saved);

Error old_megatron_version();

}  // namespace tpload
