#pragma once

#include "formats/catalog.h"
#include "formats/file_contents.h"
#include "io/storage.h"

namespace tpload {

/// Reads the header of a safetensors or torch.save file, told apart by content.
FileContents read_file_contents(const File& file);

/// Adds the files to the catalog, and returns each one's tensors. One error lists every bad file.
std::vector<std::vector<StoredTensor>> read_weight_files(Storage& storage,
                                                         const std::vector<std::string>& paths,
                                                         Catalog& catalog);

/// `name` under `folder`, for a name that came from a file. Throws if it would lead elsewhere.
std::string path_inside(const std::string& folder, const std::string& name);

}  // namespace tpload
