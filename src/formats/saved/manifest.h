#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "core/view.h"

namespace tpload {

inline constexpr const char* kManifestName = "tpload.json";

/// A folder that holds this file is still being written, or its writer died.
inline constexpr const char* kUnfinishedMarker = "tpload.unfinished";

/// The index of a folder that tpload saved. docs/saved-format.md specifies it.
struct Manifest {
  static constexpr int64_t kVersion = 1;

  struct RankFile {
    std::string name;
    int rank = 0;
    std::string digest;  ///< Of all its bytes.
    std::string label;   ///< The file's header has it too. It may be empty.

    auto fields() { return std::tie(name, rank, digest, label); }
  };

  struct Holder {
    int tp_index = 0;
    Dims at;  ///< Where the box starts in that rank's tensor.
  };

  /// A box of the whole tensor.
  struct SavedBox {
    Box box;
    std::vector<Holder> holders;
  };

  struct Tensor {
    std::string name;
    DType dtype = DType::uint8;
    Dims shape;
    std::vector<int> stages;
    std::size_t boxes = 0;  ///< An index into `box_sets`, which most tensors share with others.
  };

  int tp = 1;
  int pp = 1;
  int dp = 1;
  std::string layout;
  std::string config;  ///< The name of the model's config file; empty if there is none.
  std::optional<DType> dtype;
  std::string architecture;  ///< The text of the user's own architecture file, if there was one.
  std::vector<RankFile> files;
  std::vector<std::vector<SavedBox>> box_sets;
  std::vector<Tensor> tensors;

  /// With the names of the Hugging Face tensors, whatever the layout.
  std::vector<std::pair<std::string, std::string>> digests;
};

std::string rank_file_name(int rank, int part);

/// Ties a file to its place in one save.
std::string rank_file_label(int rank, int part, const std::string& digest);

std::string format_manifest(const Manifest& manifest);

/// Checks each index and rank against the rest, but not the boxes against the shapes.
Manifest parse_manifest(std::string_view text);

}  // namespace tpload
