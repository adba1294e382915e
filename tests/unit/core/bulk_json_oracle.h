#pragma once

#include <set>

#include "core/bulk_json.h"
#include "core/errors.h"
#include "core/json.h"
#include "core/json_text.h"

namespace tpload {

/// Whether read_bulk_json() takes `text` exactly if nlohmann_json finds an object in it, and gives
/// the same keys. Throws if the text is past a limit.
inline bool bulk_json_agrees(std::string_view text) {
  check_json_limits(text, kMostJsonValues);
  const SortedJson tree = SortedJson::parse(text, nullptr, false);
  std::set<std::string> keys;
  try {
    read_bulk_json(std::string(text), "", [&](std::string_view key, BulkValue value) {
      keys.emplace(key);
      skip_value(value);
    });
  } catch (const Error&) {
    return !tree.is_object();
  }
  const auto in_tree = [&](const std::string& key) { return tree.contains(key); };
  return tree.is_object() && tree.size() == keys.size() && std::ranges::all_of(keys, in_tree);
}

}  // namespace tpload
