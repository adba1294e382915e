#pragma once

#include "operations/save/output_folder.h"

namespace tpload {

struct TextFile {
  std::string name;
  std::string text;
};

/// Collective. Rank 0 writes what lies beside the checkpoint and is not weights, and after that
/// `own`, which take the place of any files of the same names. Returns warnings of what it left.
std::vector<std::string> write_side_files(Job& job, const Checkpoint& checkpoint,
                                          const std::vector<TextFile>& own, OutputFolder& folder);

}  // namespace tpload
