#pragma once

#include <functional>
#include <iterator>
#include <type_traits>
#include <vector>

namespace tpload {

/// What `convert`, a function or a member, gives for each item.
template <class Items, class Convert>
auto transformed(const Items& items, const Convert& convert) {
  std::vector<std::decay_t<decltype(std::invoke(convert, *std::begin(items)))>> results;
  results.reserve(std::size(items));
  for (const auto& item : items) results.push_back(std::invoke(convert, item));
  return results;
}

}  // namespace tpload
