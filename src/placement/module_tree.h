#pragma once

#include <valarray>

#include "placement/placement.h"

namespace tpload {

/// Bytes on each rank of a tp group.
using RankBytes = std::valarray<int64_t>;

/// A model's modules and tensors with the bytes that they will take, under the names that a device
/// map uses. It borrows those names from the checkpoint.
struct ModuleTree {
  struct Node {
    /// In the order in which a module registers them.
    enum class Kind : std::uint8_t { stored, module, computed };

    std::string_view name;
    Kind kind = Kind::module;
    int tensor = -1;  ///< For a stored one, its index in the checkpoint.
    int parent = -1;
    int end = 0;   ///< The nodes under it run from its own number up to this one.
    int size = 0;  ///< An index into `sizes`.

    std::string_view class_name;  ///< Set for a layer, and for a module that stays whole.
    bool is_layer = false;        ///< One of the repeated blocks that stages are dealt.
    bool no_split = false;        ///< It is of a class that stays on one device.
    bool has_modules = false;
    bool is_optional = false;  ///< A stored tensor of an optional module.

    bool is_splittable() const { return has_modules && !no_split; }
  };

  std::vector<Node> nodes;               ///< Parents first, in the order of registration.
  std::vector<ShortList<int>> names_of;  ///< For each tensor, its nodes in order.

  /// Nodes that are made alike share one, as the experts of a mixture do. The first is zero.
  std::vector<RankBytes> sizes;

  /// Of all that is under a node. A tie counts under its first name alone.
  const RankBytes& bytes(int node) const { return sizes[nodes[node].size]; }
  const RankBytes& tensor_bytes(int tensor) const { return bytes(names_of[tensor].front()); }
  const RankBytes& no_bytes() const { return sizes.front(); }

  std::vector<int> children(int node) const;

  /// Whether `node` is `outer`, or lies under it.
  bool is_within(int node, int outer) const { return outer <= node && node < nodes[outer].end; }

  /// The outermost nodes that cannot be split, in order. Each tensor's node is within one.
  std::vector<int> units() const;
};

/// For each node, its home if the map names it. The others inherit theirs.
using Assignment = std::vector<std::optional<Home>>;

/// Takes each tensor's dtype and slicing from `placement`. Refuses a --no-split class that the
/// model lacks.
ModuleTree build_module_tree(const Checkpoint& checkpoint, const Placement& placement,
                             const std::vector<std::string>& no_split);

}  // namespace tpload
