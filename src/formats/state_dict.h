#pragma once

#include <functional>
#include <optional>

#include "formats/file_contents.h"
#include "formats/pickle.h"

namespace tpload {

/// How a pickle from torch.save refers to a block of data.
struct StorageId {
  std::string_view key;
  std::optional<DType> dtype;  ///< Empty for one that tpload does not load.
  int64_t bytes = 0;
};

std::optional<StorageId> storage_id(const PyValue& value);

/// Gives a storage's bytes in the file, or throws.
using StorageFinder = std::function<Range(std::string_view key)>;

/// Finds the model's tensors in what was saved: a state dict, a training checkpoint that holds one,
/// or a lone tensor. Nested dicts give dotted names; all else is listed as skipped.
FileContents read_state_dict(const PyValue& saved, const StorageFinder& find_storage);

}  // namespace tpload
