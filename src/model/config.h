#pragma once

#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "core/dtype.h"

namespace tpload {

/// A checkpoint's config.json or params.json. Other programs write these, so unknown keys are fine.
class ModelConfig {
 public:
  /// For a checkpoint that has none.
  ModelConfig();
  ModelConfig(std::string path, std::string text);

  const std::string& path() const { return path_; }
  const std::string& text() const { return text_; }

  /// The value under a dotted key; null if there is none.
  const nlohmann::json& find(std::string_view key) const;

  /// Tells a key that is null from one that is absent.
  bool has(std::string_view key) const;

  /// Empty if it names none. Meta's and DeepSeek's own files never do, and are known by their keys.
  std::string model_type() const;

  struct DeclaredDType {
    DType dtype;
    std::string key;
  };
  std::optional<DeclaredDType> dtype() const;

  bool is_quantized() const;

  /// A copy to change, and then to write with `config_text`. Unlike `find`, it keeps Python's NaN
  /// and Infinity, as numbers that stand in for them.
  nlohmann::ordered_json editable() const;

  /// The same file, with such a copy as its contents.
  ModelConfig edited(const nlohmann::ordered_json& json) const;

  /// The texts of a quantiser's own files beside it, by name.
  std::map<std::string, std::string> quantizer_files;

 private:
  std::string path_;
  std::string text_;
  std::shared_ptr<const nlohmann::json> json_;
};

std::string config_text(const nlohmann::ordered_json& json);

}  // namespace tpload
