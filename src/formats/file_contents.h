#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "core/view.h"
#include "formats/limits.h"

namespace tpload {

/// A tensor that lies whole in one file.
struct FileTensor {
  std::string name;
  View view;

  auto fields() { return std::tie(name, view); }
};

/// Where a file's tensor begins in a larger one, as torch.distributed.checkpoint records it.
struct SliceOrigin {
  std::string name;
  Dims origin;

  auto fields() { return std::tie(name, origin); }
};

struct FileContents {
  std::string format;
  std::vector<FileTensor> tensors;
  std::vector<std::string> skipped;
  std::string label;  ///< Of a file that tpload saved: see Manifest::RankFile.
  std::vector<SliceOrigin> origins;

  void add(std::string name, const View& view) {
    check_tensors_in_file(tensors.size() + 1);
    check_name_length(name);
    tensors.push_back({std::move(name), view});
  }

  auto fields() { return std::tie(format, tensors, skipped, label, origins); }
};

}  // namespace tpload
