#pragma once

#include <string>
#include <tuple>

#include "formats/catalog.h"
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

  std::string args;  ///< As a JSON object, without those that are None; empty if there are none.

  /// What all the files of one save agree on.
  auto sizes() const {
    return std::tie(iteration, tp, stages, expert_ranks, expert_tp, layers, experts, tied,
                    versioned);
  }
  auto fields() {
    return std::tie(iteration, tp, stages, expert_ranks, expert_tp, layers, experts, tied,
                    versioned, args);
  }
};

/// `saved` is the dict that holds `args`. Throws for a version whose QKV order is another.
MegatronRun read_megatron_run(const PyValue& saved);

Error old_megatron_version();

/// `file` does not go with the catalog's first.
Error different_saves(const Catalog& catalog, int file);

}  // namespace tpload
