#pragma once

#include <tpload/options.h>

#include "checkpoint/checkpoint.h"

namespace tpload {

/// Decides the dtype that each tensor is held in. docs/dtypes.md gives the rules.
class DTypePolicy {
 public:
  /// Refuses an unknown dtype, and a module name that matches no tensor. `checkpoint` must outlive
  /// this.
  DTypePolicy(const Checkpoint& checkpoint, const Options& options);

  /// Empty if the checkpoint has nothing to cast.
  std::optional<DType> model_dtype() const { return model_dtype_; }

  DType of(const LogicalTensor& tensor) const;

 private:
  struct Override {
    std::string option;
    std::string module;
    std::optional<DType> dtype;  ///< Empty for "as stored".
  };

  bool names(const std::string& module, const LogicalTensor& tensor) const;
  void require_match(const std::string& option, const std::string& module) const;
  const Override* override_for(const LogicalTensor& tensor) const;
  DType by_default(const LogicalTensor& tensor) const;

  const Checkpoint& checkpoint_;
  std::optional<DType> model_dtype_;
  bool keeps_stored_ = false;
  bool quantized_ = false;
  std::vector<std::string> protected_;
  std::vector<std::string> left_as_stored_;
  std::vector<Override> overrides_;
  std::vector<std::string> promoted_;
};

}  // namespace tpload
