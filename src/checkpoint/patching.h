#pragma once

#include "checkpoint/checkpoint.h"

// Changes to a box of a tensor. The pieces that cross its edge are cut there, so where rows are
// shuffled, the box holds whole heads.

namespace tpload {

/// Puts `patch` in the place of what was in its box. Returns whether that had any products.
bool overwrite_box(LogicalTensor& tensor, const Piece& patch);

/// Adds the terms and products of `addition` to what is in its box.
void add_to_box(LogicalTensor& tensor, const Piece& addition);

}  // namespace tpload
