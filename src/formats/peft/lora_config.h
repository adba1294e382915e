#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/arithmetic.h"

namespace tpload {

/// What an adapter_config.json says about merging. Modules are named as in the base model.
class LoraConfig {
 public:
  /// Refuses any adapter that is more than a sum of products and a few whole tensors.
  explicit LoraConfig(const std::string& text);

  int64_t rank_of(const std::string& module) const;
  float scale_of(const std::string& module) const;

  /// Whether the tensor lies in one of `modules_to_save`.
  bool saves(const std::string& tensor) const;

  bool fan_in_fan_out = false;
  bool lora_bias = false;
  bool ensure_weight_tying = false;

  /// Keys that this version does not know, and that are null, false or empty.
  std::vector<std::string> unknown_keys;

 private:
  class ByModule;

  std::shared_ptr<const ByModule> ranks_;
  std::shared_ptr<const ByModule> alphas_;
  bool use_rslora_ = false;
  std::vector<std::string> modules_to_save_;
};

}  // namespace tpload
