#pragma once

#include <string_view>

#include "formats/file_contents.h"
#include "store/store.h"

namespace tpload {

bool looks_like_safetensors(std::string_view start);

/// Reads and checks the header. Tensors come in the order of their data.
FileContents read_safetensors(const File& file);

/// Lays out a file of these tensors: sets their views' offsets and strides, and returns the bytes
/// that go before the data.
std::string lay_out_safetensors(std::vector<FileTensor>& tensors, std::string_view label = {});

}  // namespace tpload
