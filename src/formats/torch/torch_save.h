#pragma once

#include <string_view>

#include "formats/torch/state_dict.h"
#include "store/store.h"

namespace tpload {

bool looks_like_torch_save(std::string_view start);

using SavedVisitor = std::function<void(const PyValue& saved, const StorageFinder& find_storage)>;

/// Reads what torch.save wrote to `extent` of a file, as a zip or in the older plain form. It runs
/// no code and reads no weights.
void visit_torch_save(const File& file, Range extent, const SavedVisitor& visit);

/// The same, for the model's tensors in it.
FileContents read_torch_save(const File& file, Range extent);

}  // namespace tpload
