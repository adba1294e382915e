#pragma once

#include <string_view>

#include "formats/file_contents.h"
#include "store/store.h"

namespace tpload {

bool looks_like_safetensors(std::string_view start);

/// Reads and checks the header at `start`. Tensors come in the order of their data, which reaches
/// the file's end.
FileContents read_safetensors(const File& file, int64_t start = 0);

/// Lays out a file of these tensors: sets their views' offsets and strides, and returns the bytes
/// that go before the data.
std::string lay_out_safetensors(std::vector<FileTensor>& tensors, std::string_view label = {});

}  // namespace tpload
