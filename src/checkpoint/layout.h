#pragma once

#include "checkpoint/layout_tensor.h"

namespace tpload {

struct Layout {
  std::string name;
  std::vector<LayoutTensor> tensors;  ///< In the order of their first sources.
  std::vector<int> owner;  ///< For each of the model's tensors, the one that it is part of.

  const LayoutTensor& holder_of(int source) const { return tensors[owner[source]]; }
};

/// "hf", or a layout that the architecture defines; refuses any other. `ordered_groups` says that
/// quantisation groups are runs of rows, so that the group indexes of all modules are equal.
Layout build_layout(const Model& model, const std::string& name, bool ordered_groups = true);

}  // namespace tpload
