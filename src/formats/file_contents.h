#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "core/view.h"

namespace tpload {

/// The largest real checkpoints have about 100,000 tensors, over many files.
inline constexpr std::size_t kMostTensorsInFile = 250'000;
inline constexpr std::size_t kLongestTensorName = 1024;
inline constexpr std::size_t kMostSkippedListed = 10'000;

void check_tensor_name(std::string_view name);

/// A tensor that lies whole in one file.
struct FileTensor {
  std::string name;
  View view;

  auto fields() { return std::tie(name, view); }
};

struct FileContents {
  std::string format;
  std::vector<FileTensor> tensors;
  std::vector<std::string> skipped;

  /// Enforces the limits.
  void add(std::string name, const View& view);

  auto fields() { return std::tie(format, tensors, skipped); }
};

}  // namespace tpload
