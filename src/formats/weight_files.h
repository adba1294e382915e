#pragma once

#include <set>

#include "formats/catalog.h"
#include "formats/file_contents.h"
#include "store/storage.h"

namespace tpload {

/// Throws if the file is what a failed download tends to leave in the place of weights.
void reject_impostors(const File& file);

/// Reads the header of a safetensors or torch.save file, told apart by content.
FileContents read_file_contents(const File& file);

/// Adds the files to the catalog, and returns what `parser` made of each. One error lists every bad
/// file.
std::vector<std::string> parse_weight_files(Storage& storage, const std::vector<std::string>& paths,
                                            Catalog& catalog, const Storage::Parser& parser);

/// The tensors of the catalog's file number `file`. What it skips is added to the catalog.
std::vector<StoredTensor> take_tensors(FileContents contents, int file, Catalog& catalog);

/// Both of those, for files of plain tensors.
std::vector<std::vector<StoredTensor>> read_weight_files(Storage& storage,
                                                         const std::vector<std::string>& paths,
                                                         Catalog& catalog);

/// The plainest spelling of a file's name that came from another file. Throws if it would lead out
/// of the folder. Links are not followed: those of the Hugging Face cache all lead elsewhere.
std::string name_inside(const std::string& name);

/// The same, under `folder`.
std::string path_inside(const std::string& folder, const std::string& name);

/// The names in `folder` of these files, or of the subfolders that they lie in.
std::set<std::string> names_within(const std::string& folder, const std::vector<SourceFile>& files);

}  // namespace tpload
