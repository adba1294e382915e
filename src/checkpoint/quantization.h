#pragma once

#include "checkpoint/checkpoint.h"

// A quantised weight comes with companions: scales, zero points, or the packed words that stand in
// its place. Architectures describe only plain weights, and the companions' rules follow from
// those.

namespace tpload {

/// "a.qweight" is the leaf "qweight" of the weight "a.weight".
struct CompanionName {
  std::string weight;
  std::string leaf;

  /// The companion's name if its weight had another.
  std::string beside(const std::string& weight_name) const;
};

std::optional<CompanionName> split_companion_name(const std::string& name);

/// Whether a companion with this leaf holds the packed values, in its weight's place.
bool replaces_weight(std::string_view leaf);

/// The same for a checkpoint's tensor, whatever its layout calls it. It also knows the companions
/// of other schemes by their form, such as "a.weight_packed". A weight itself has an empty leaf.
CompanionName as_companion(const Checkpoint& checkpoint, const LogicalTensor& tensor);

/// A companion that the checkpoint holds for one of the model's tensors.
struct StoredCompanion {
  int weight = 0;
  std::string leaf;
  Dims shape;  ///< As stored; it may be a slice, or fused with others.
  DType dtype = DType::uint8;
  std::optional<DType> weight_dtype;  ///< If the weight is stored under its plain name.
};

/// Adds rules for the companions, each after its weight, and makes all splits keep to the blocks.
void add_companions(Model& model, const ModelConfig& config,
                    const std::vector<StoredCompanion>& companions);

/// Whether each quantisation group is a run of rows, as it is without GPTQ's `desc_act`.
bool has_ordered_groups(const ModelConfig& config);

/// One value for a whole attention module's cache, which needs no rule to be held by every rank.
bool is_cache_scale(const LogicalTensor& tensor);

/// Refuses quantised values that lack a scale or a zero point which their scheme needs.
void require_whole_modules(const Checkpoint& checkpoint);

/// Marks the tensors that must never be cast. It needs no architecture.
void mark_quantized_parts(std::vector<LogicalTensor>& tensors);

}  // namespace tpload
