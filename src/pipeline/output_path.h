#pragma once

#include <tpload/options.h>

#include <string>

namespace tpload {

/// Refuses a `path` for a report or a trace that cannot be written, or that names a checkpoint's
/// file. It is checked first, since a slip should cost neither a run nor the weights. An empty one
/// passes, and so does one in `output_folder`, which is yet to be made.
void require_output_path(const char* option, const std::string& path, const std::string& checkpoint,
                         const Options& options, const std::string& output_folder);

}  // namespace tpload
