#pragma once

#include <string>

namespace tpload {

/// Where huggingface_hub keeps its models, given this process's environment.
std::string hub_cache_folder();

}  // namespace tpload
