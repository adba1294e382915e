#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/arithmetic.h"

namespace tpload {

/// An axis, or a section of a fused one, that tensor parallelism divides: `count` whole things of
/// `unit` elements each.
struct Split {
  enum class Kind : std::uint8_t {
    rows,        ///< Dealt in runs.
    heads,       ///< Query heads, which stay with their group's KV head.
    kv_heads,    ///< Dealt in runs; repeated once the ranks outnumber them.
    vocabulary,  ///< Padded with zeros until it divides.
  };

  std::string name;
  Kind kind = Kind::rows;
  int64_t count = 0;
  int64_t unit = 1;
  int64_t groups = 0;  ///< For `heads`: the number of KV heads, which divides `count`.

  int64_t extent() const { return count * unit; }

  /// Why it cannot be divided among `tp` ranks; empty if it can.
  std::optional<std::string> obstacle(int tp, bool uneven) const;

  /// The elements that one rank holds, if there is no obstacle. Those past `extent()` are padding.
  Range part(int tp, int index) const;
};

/// How a tensor is divided. A fused tensor has several sections along the axis.
struct SplitRule {
  int axis = 0;
  std::vector<Split> sections;
};

}  // namespace tpload
