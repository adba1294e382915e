#pragma once

#include "formats/catalog.h"
#include "model/model.h"

namespace tpload {

/// A tensor of some layout, and how it is made of the model's Hugging Face tensors.
struct LayoutTensor {
  struct Part {
    int source = 0;  ///< An index into the model's tensors.
    Box box;         ///< In the source's coordinates.
    Dims at;         ///< Where that box starts here.
  };

  ModelTensor described;  ///< Its `tied_to` is an index into the layout's tensors.
  std::vector<Part> parts;

  bool transposed = false;  ///< The source's last two axes are swapped.
  bool stacked = false;     ///< Axis 0 is new.
  int64_t rotary_rows = 0;  ///< If not 0, heads of this many rows are in pairs.

  /// The sources are known to be equal, and each part is the whole tensor.
  bool one_for_all = false;

  /// Why it cannot be made from its sources, nor they from it; empty if it can.
  std::string obstacle;

  /// A source's shape, origin or strides on this tensor's axes.
  Dims oriented(const Dims& dims, int64_t on_new_axis) const;

  /// The share of a source's piece that belongs to `part`, in this tensor's coordinates.
  std::optional<Piece> from_source(const Part& part, const Piece& piece) const;

  /// The reverse.
  std::optional<Piece> to_source(const Part& part, const Piece& piece) const;
};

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
