#pragma once

#include "formats/file_contents.h"

namespace tpload {

/// A further name for one of a file's tensors, which then share a storage.
struct Alias {
  std::string name;
  std::size_t tensor = 0;
};

/// The data.pkl that `torch.save` writes for a flat dict. A tensor's storage has its index as key.
std::string pickled_dict(const std::vector<FileTensor>& tensors, const std::vector<Alias>& aliases);

}  // namespace tpload
