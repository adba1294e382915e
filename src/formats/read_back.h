#pragma once

#include <string_view>

#include "formats/torch/state_dict.h"

// Writing must fail rather than leave a file that is past a reader's limits. Each of these throws
// if the reader would, and the caller adds the file's name.

namespace tpload {

void read_back_safetensors_header(std::string_view header);
void read_back_weight_index(std::string_view text);
void read_back_manifest(std::string_view text);
void read_back_pickle(std::string_view bytes, const StorageFinder& find_storage);

}  // namespace tpload
