#pragma once

#include "placement/placement.h"

namespace tpload {

/// A file of weights to write, and the rank of the mesh whose tensors it holds.
struct PlannedFile {
  std::string name;
  int rank = 0;
  std::vector<std::size_t> tensors;  ///< Indexes into the checkpoint's.
  std::optional<int> saved_part;     ///< Set for a file of a saved folder, which gets a label.
};

/// Deals a rank's tensors, in order, into unnamed files of at most `limit` bytes of data. A larger
/// tensor gets a file to itself. There is at least one file.
std::vector<PlannedFile> plan_parts(const Placement& placement, int rank, int64_t limit);

/// A rank's files in a saved folder.
std::vector<PlannedFile> plan_saved_files(const Placement& placement, int rank);

}  // namespace tpload
