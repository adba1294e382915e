#pragma once

#include <map>
#include <string>

#include "formats/catalog.h"

namespace tpload {

/// Megatron counts layers from 0 in each stage; this gives them their numbers in the whole model.
class LayerNumbering {
 public:
  /// Takes the stages, or virtual stages, in the order in which the model runs them.
  void renumber(std::vector<StoredTensor>& stage);

  /// How many there are so far, by the name of the module that holds them.
  const std::map<std::string, int64_t>& layers() const { return layers_; }

 private:
  std::map<std::string, int64_t> layers_;
};

/// Gives one expert rank's experts their numbers in the whole model, and one spelling:
/// "experts.local_experts.N". Only the first rank keeps the tensors that all of them repeat.
void renumber_experts(std::vector<StoredTensor>& held, int64_t expert_rank, int64_t expert_ranks);

}  // namespace tpload
