#pragma once

#include "formats/catalog.h"
#include "io/storage.h"

// One reader for each way of spreading a checkpoint over files. Each fills a catalog whose folder
// is set, and takes names within that folder.

namespace tpload {

/// A Hugging Face index, and the files of whole tensors that it names.
void read_indexed(Storage& storage, const std::string& index_name, Catalog& catalog);

/// The files of each tensor-parallel rank, in order; or of one, which then holds whole tensors.
void read_rank_files(Storage& storage, const std::vector<std::vector<std::string>>& names,
                     Catalog& catalog);

/// A folder that tpload saved.
void read_saved(Storage& storage, Catalog& catalog);

}  // namespace tpload
