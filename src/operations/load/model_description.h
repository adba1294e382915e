#pragma once

#include <tpload/options.h>

#include "job/job.h"

namespace tpload {

/// Collective, inside `Job::run`. What a rank needs to build the model that a checkpoint of any
/// format holds, even if it cannot see the files, as JSON: "folder"; "config" and
/// "generation_config", the texts of Hugging Face's files, which are empty if there are none;
/// "dtype", or null; "path"; "has_adapter"; its own "code"; "warnings"; and this "rank" of "ranks".
std::string describe_model(Job& job, const std::string& path, const Options& options);

}  // namespace tpload
