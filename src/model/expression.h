#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "core/json.h"

namespace tpload {

/// Gives meaning to the names in an expression. Null stands for "not known".
struct Scope {
  std::function<SortedJson(const std::string& name)> value_of;
  std::function<SortedJson(const std::string& tensor)> rows_of;
};

/// Evaluates the small language of architecture files, which docs/adding-a-model.md describes.
/// Whatever depends on an unknown value is unknown, until `??` supplies another.
SortedJson evaluate(std::string_view expression, const Scope& scope);

}  // namespace tpload
