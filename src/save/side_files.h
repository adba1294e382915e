#pragma once

#include "save/output_folder.h"

namespace tpload {

struct TextFile {
  std::string name;
  std::string text;
};

/// Whether it is a model's config or part of its tokenizer, by its name.
bool travels_with_weights(std::string_view name);

/// Collective. Rank 0 writes the checkpoint's config and tokenizer files, and after them `own`,
/// which take the place of any that have the same names.
void write_side_files(Job& job, const Checkpoint& checkpoint, const std::vector<TextFile>& own,
                      OutputFolder& folder);

}  // namespace tpload
