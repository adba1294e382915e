#pragma once

#include "operations/save/output_folder.h"

namespace tpload {

struct TextFile {
  std::string name;
  std::string text;
};

/// Collective. Rank 0 writes the checkpoint's config and tokenizer files, and after them `own`,
/// which take the place of any that have the same names.
void write_side_files(Job& job, const Checkpoint& checkpoint, const std::vector<TextFile>& own,
                      OutputFolder& folder);

}  // namespace tpload
