#pragma once

#include <set>

#include "core/errors.h"
#include "core/json.h"
#include "model/model.h"

namespace tpload {

/// What a table of configs/settings/ makes of one format's settings; see docs/contributing.md.
struct Translation {
  bool applies = false;  ///< Whether the table is for this kind of model.
  Json written = Json::object();

  /// Without these the model computes something else. Each is "key" or "key=value".
  std::vector<std::string> lost;

  /// Those of `lost` that give the stored weights another meaning, which no config can make up for.
  std::vector<std::string> lost_in_weights;

  /// The keys that the other file contradicts.
  std::vector<std::string> disputed;

  /// The table's own, and one for all the keys that it does not know.
  std::vector<std::string> warnings;

  /// The keys on which all the above depend.
  std::set<std::string> consulted;
};

/// `other` is a file of the target format that came with the source; it may be empty.
Translation translate(std::string_view table, const ModelConfig& source, const ModelConfig& other,
                      const std::optional<Model>& model);

std::string listed_settings(const std::vector<std::string>& settings);

/// `source` is where the lost settings stand.
Error untranslatable(std::string_view source, const std::vector<std::string>& lost);

/// For settings that a config.json which the user supplied may or may not stand for.
std::string unconfirmed_settings_warning(std::string_view source,
                                         const std::vector<std::string>& settings);

}  // namespace tpload
