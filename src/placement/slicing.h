#pragma once

#include <functional>
#include <span>
#include <vector>

#include "core/view.h"
#include "model/split.h"

namespace tpload {

/// A box of a whole tensor, and the ranks of a tp group that hold it.
struct Share {
  struct Holder {
    int tp_index = 0;
    Dims at;  ///< Where the box starts in that rank's tensor.
  };

  Box box;
  std::vector<Holder> holders;  ///< In order of tp index.

  /// Null if that rank does not hold it.
  const Holder* holder(int tp_index) const;
};

/// A value for each rank of a tp group, or one for them all. Expert parallelism has a slicing for
/// each rank, so a value for each rank in each would take the square of the group's size.
template <class Value>
class ByTpIndex {
 public:
  ByTpIndex() = default;
  ByTpIndex(std::vector<Value> values) : values_(std::move(values)) {}
  ByTpIndex(std::initializer_list<Value> values) : values_(values) {}

  const Value& operator[](int index) const { return values_[values_.size() == 1 ? 0 : index]; }
  Value& operator[](int index) { return values_[values_.size() == 1 ? 0 : index]; }

 private:
  std::vector<Value> values_;
};

/// How a tp group divides a tensor. Shares do not overlap, and none is empty.
struct Slicing {
  std::vector<Share> shares;

  /// If it is not -1, the shares follow each other along this axis, in order.
  int axis = -1;

  /// The shape of the rank's tensor, and the box of it that is zero padding, if any.
  ByTpIndex<Dims> shapes;
  ByTpIndex<std::optional<Box>> padding;

  /// For a whole expert: the one tp index that has the tensor at all.
  std::optional<int> sole_holder;

  /// For a caller's tensor: whether each tp index has it.
  std::vector<bool> is_wished_by;

  bool is_held_by(int tp_index) const {
    return is_wished_by.empty() ? sole_holder.value_or(tp_index) == tp_index
                                : is_wished_by[tp_index];
  }

  /// A run of shares that includes all those that meet `box`.
  std::span<const Share> near(const Box& box) const;
};

/// `rule` has no obstacle at this size; if it is null, every rank holds the whole tensor.
Slicing slice_tensor(const Dims& shape, const SplitRule* rule, int tp);

/// `band` is a box of that rank's own tensor. Visits its parts that are not padding, in the whole
/// tensor's coordinates.
void for_each_share_in(const Slicing& slicing, int tp_index, const Memory& band,
                       const std::function<void(const Share&, const Memory&)>& visit);

}  // namespace tpload
