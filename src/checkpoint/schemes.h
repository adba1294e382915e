#pragma once

#include <memory>

#include "model/config.h"
#include "store/storage.h"

namespace tpload {

/// How one module's weight is quantised.
struct Scheme {
  enum class Form : std::uint8_t {
    unknown,
    exempt,          ///< The settings leave this module alone.
    elements,        ///< `weight`, with a byte for each value.
    gptq,            ///< `qweight`, transposed, with inputs packed in words.
    awq,             ///< `qweight`, transposed, with outputs packed in words.
    words,           ///< `weight_packed`, with inputs packed in words.
    pairs,           ///< `weight_packed`, with two inputs in a byte.
    pairs_in_place,  ///< The same, as `weight`.
  };

  Form form = Form::unknown;
  int64_t bits = 8;

  /// The outputs and inputs that share a scale. With no inputs, the scale's own shape tells whether
  /// there is one for each output or one for all.
  int64_t scale_outputs = 1;
  int64_t scale_inputs = 0;

  /// Whether those inputs are neighbours, as they are unless an index says where each belongs.
  bool ordered = true;

  bool has_zero_points = false;
  bool has_global_scale = false;
};

/// Experts in FP4 within an FP8 checkpoint, as in DeepSeek-V4.
inline constexpr Scheme kFp4Experts{.form = Scheme::Form::pairs_in_place, .scale_inputs = 32};

/// The scheme of each module, from a config and the quantiser's files.
class Schemes {
 public:
  explicit Schemes(const ModelConfig& config);
  ~Schemes();

  /// As the quantiser calls it, such as "gptq" or "modelopt NVFP4"; empty if nothing says.
  std::string name() const;

  /// `is_quantized` says that the module's tensors show it to be, whatever the lists of names say;
  /// those may be a running model's, and not the stored ones. The result lives as long as this.
  const Scheme& of(const std::string& module, bool is_quantized) const;

  /// Whether that holds of every module's scheme.
  bool are_all_ordered() const;

 private:
  class Rules;
  std::unique_ptr<Rules> rules_;
};

/// A config file with those of the quantiser that lie beside it.
ModelConfig read_model_config(Storage& storage, const std::string& path);

}  // namespace tpload
