#pragma once

#include <string>
#include <utility>
#include <vector>

namespace tpload {

/// The `weight_map` of a Hugging Face index.
struct WeightIndex {
  std::vector<std::string> files;  ///< Each lies inside the folder, and has one spelling.
  std::vector<std::pair<std::string, std::size_t>> tensors;  ///< With an index into `files`.
};

WeightIndex parse_weight_index(std::string text);

}  // namespace tpload
