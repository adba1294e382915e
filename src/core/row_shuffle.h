#pragma once

#include <functional>
#include <tuple>

#include "core/view.h"

namespace tpload {

/// Rotary embeddings turn a head's rows two by two. Meta keeps the two side by side, in pairs;
/// Hugging Face keeps them half a head apart. This says that a view has the one order, where its
/// tensor has the other.
struct RowShuffle {
  enum class Stored : std::uint8_t { in_order, in_pairs, in_halves };

  Stored stored = Stored::in_order;
  int64_t head_rows = 0;  ///< Even. The view covers whole heads on axis 0.

  explicit operator bool() const { return stored != Stored::in_order; }
  auto fields() { return std::tie(stored, head_rows); }
};

/// Matches `memory`, whose box lies within that of `source`, with the elements of `source` that
/// belong there. The two views of each visit have the same box, which only serves to pair them.
void for_each_unshuffled(const View& source, RowShuffle shuffle, const Memory& memory,
                         const std::function<void(const View& from, const Memory& to)>& visit);

}  // namespace tpload
