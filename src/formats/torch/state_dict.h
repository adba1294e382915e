#pragma once

#include <array>
#include <functional>
#include <optional>

#include "formats/file_contents.h"
#include "formats/torch/pickle.h"

namespace tpload {

inline constexpr int kDeepestDict = 16;

/// A training checkpoint keeps the model under one of these keys, beside the optimizer's state.
inline constexpr std::array<std::string_view, 5> kModelKeys{
    "model", "state_dict", "model_state_dict", "model_state", "module"};

/// Whether a dotted name is that of an optimizer's state, or of the like.
bool is_training_state(std::string_view name);

/// The list and its names are kept to their limits.
void list_skipped(std::vector<std::string>& skipped, std::string_view name);

/// How a pickle from torch.save refers to a block of data.
struct StorageId {
  std::string_view key;
  std::optional<DType> dtype;  ///< Empty for one that tpload does not load.
  int64_t bytes = 0;
};

std::optional<StorageId> storage_id(const PyValue& value);

/// Empty for a dtype that torch saves in an untyped storage.
std::string_view storage_class_of(DType dtype);

/// Gives a storage's bytes in the file, or throws.
using StorageFinder = std::function<Range(std::string_view key)>;

/// Finds the model's tensors in what was saved: a state dict, a training checkpoint that holds one,
/// or a lone tensor. Nested dicts give dotted names; all else is listed as skipped.
FileContents read_state_dict(const PyValue& saved, const StorageFinder& find_storage);

}  // namespace tpload
