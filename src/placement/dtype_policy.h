#pragma once

#include "checkpoint/checkpoint.h"

namespace tpload {

/// The options of the same names.
struct DTypeSettings {
  std::string dtype = "auto";
  std::vector<std::string> keep_fp32;
  std::vector<std::string> keep_stored;
  std::map<std::string, std::string> dtype_of;
  std::vector<std::string> promote_trainable;
};

/// What a caller's model says of one of its tensors.
struct Declared {
  /// Whether its lists name the tensor. They mean what an architecture's do.
  bool keep_fp32 = false;
  bool keep_fp32_strict = false;

  /// Set if the tensor was built in another dtype than most of the model.
  std::optional<DType> dtype;

  /// Whether that dtype yields only to the options that name the tensor.
  bool dtype_is_final = false;

  bool operator==(const Declared&) const = default;
  auto fields() { return std::tie(keep_fp32, keep_fp32_strict, dtype, dtype_is_final); }
};

/// Decides the dtype that each tensor is held in. docs/command-line.md gives the rules.
class DTypePolicy {
 public:
  /// Refuses an unknown dtype, and a module name that matches no tensor. `checkpoint` must outlive
  /// this.
  DTypePolicy(const Checkpoint& checkpoint, const DTypeSettings& settings);

  /// Empty if the checkpoint has nothing to cast.
  std::optional<DType> model_dtype() const { return model_dtype_; }

  DType of(const LogicalTensor& tensor, const Declared& declared = {}) const;

 private:
  struct Override {
    std::string option;
    std::string module;
    std::optional<DType> dtype;  ///< Empty for "as stored".
  };

  bool names(const std::string& module, const LogicalTensor& tensor) const;
  void require_match(const std::string& option, const std::string& module) const;
  const Override* override_for(const LogicalTensor& tensor) const;
  DType by_default(const LogicalTensor& tensor, const Declared& declared) const;

  const Checkpoint& checkpoint_;
  std::optional<DType> model_dtype_;
  int64_t widest_narrowed_ = INT64_MAX;  ///< An element's bytes, for tensors without a rule.
  bool keeps_stored_ = false;
  bool quantized_ = false;
  bool protects_ = false;
  bool protects_strict_ = false;
  std::vector<std::string> protected_;
  std::vector<std::string> left_as_stored_;
  std::vector<Override> overrides_;
  std::vector<std::string> promoted_;
};

}  // namespace tpload
