#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/arithmetic.h"

namespace tpload {

/// So many elements of a quantised weight's companion stand for so many rows of the weight: one
/// scale for 128 rows, or three words for 32.
struct Packing {
  int64_t rows = 1;
  int64_t elements = 1;

  int64_t packed(int64_t weight_rows) const { return ceil_div(weight_rows * elements, rows); }
  auto operator<=>(const Packing&) const = default;
};

/// An axis, or a section of a fused one, that tensor parallelism divides: `count` whole things of
/// `unit` rows each.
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

  int64_t pad_to = 1;  ///< For `vocabulary`: it is first padded to a multiple of this.

  // Quantisation.
  int64_t block = 1;   ///< Every cut falls on a multiple of this many rows.
  int64_t bundle = 1;  ///< Things, or KV groups, that are dealt together so that it does.
  Packing packing;

  int64_t rows() const { return count * unit; }
  int64_t extent() const { return packing.packed(rows()); }

  /// What is dealt while the ranks do not outnumber them: things, or KV groups.
  int64_t dealt_count() const { return kind == Kind::heads ? groups : count; }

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
