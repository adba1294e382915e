#pragma once

#include <string_view>

#include "formats/file_contents.h"
#include "io/file.h"

namespace tpload {

bool looks_like_torch_save(std::string_view start);

/// Reads what torch.save wrote to `extent` of a file, as a zip or in the older plain form. It runs
/// no code and reads no weights.
FileContents read_torch_save(const File& file, Range extent);

}  // namespace tpload
