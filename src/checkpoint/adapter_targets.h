#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/rule_finder.h"
#include "formats/peft/adapter.h"

namespace tpload {

/// Finds where an adapter's changes go in a checkpoint, which may have other names and another
/// layout than the model that was trained.
class AdapterTargets {
 public:
  /// A change's part in one of the checkpoint's tensors.
  struct Patch {
    int rule = -1;     ///< The tensor's, or that of the member of its tie which is meant.
    std::string name;  ///< Where there is no rule.
    std::vector<Piece> pieces;
  };

  /// The checkpoint outlives it, and may gain tensors meanwhile.
  AdapterTargets(Checkpoint& checkpoint, const std::vector<TensorChange>& changes);

  /// Refuses a change of the wrong shape.
  std::vector<Patch> patches_of(const TensorChange& change) const;

  /// Null if the checkpoint lacks it. It is valid until a tensor is added.
  LogicalTensor* find(const Patch& patch) const;

  /// Whether the checkpoint holds it quantised, even if only under other names.
  bool is_quantized(const Patch& patch) const;

  /// Adds a tensor that the checkpoint lacks, of which the patch must be all.
  void add(const Patch& patch, const TensorChange& change);

  /// Takes the patch's tensor out of its tie. Returns whether it was in one.
  bool untie(const Patch& patch);

 private:
  void index(std::size_t position);
  void append(LogicalTensor tensor);
  std::string stored_name(const std::string& name) const;

  Checkpoint& checkpoint_;
  std::optional<RuleFinder> finder_;
  Layout trained_;  ///< The one that the adapter's names belong to.
  Layout loaded_;
  std::unordered_map<int, std::size_t> ruled_;
  std::unordered_map<std::string, std::size_t> unruled_;

  /// The unruled tensors' names without their first component; empty where several share it.
  std::unordered_map<std::string, std::string> by_ending_;
};

}  // namespace tpload
