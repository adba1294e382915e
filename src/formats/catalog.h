#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "core/row_shuffle.h"

namespace tpload {

struct SourceFile {
  std::string path;
  int64_t size = 0;
};

/// A box of a tensor, where it lies in a file.
struct Piece {
  int file = 0;  ///< An index into the catalog's files.
  View view;
  RowShuffle shuffle;

  /// If there are any, the piece is their sum. Each covers its box, and `view` only gives that box
  /// and the dtype, fp32.
  std::vector<Piece> terms;

  /// Whether it must be put together on reading, rather than just copied.
  bool is_composed() const { return shuffle || !terms.empty(); }

  /// The bytes to read for each element.
  int64_t stored_width() const;

  auto fields() { return std::tie(file, view, shuffle, terms); }
};

/// Its pieces cover its shape exactly once, and lie inside their files.
struct StoredTensor {
  std::string name;
  DType dtype = DType::uint8;
  Dims shape;
  std::vector<Piece> pieces;
};

/// What a checkpoint's headers say, before any architecture is applied.
struct Catalog {
  std::string format;
  std::string folder;
  std::vector<SourceFile> files;

  /// One list of whole tensors; or, for a format that does not record how it was split, a list for
  /// each tensor-parallel rank, in which a tensor is that rank's slice.
  std::vector<std::vector<StoredTensor>> shards;

  /// The tensor-parallel size that it was saved with.
  int saved_tp = 1;

  std::string config_path;  ///< Empty if there is none.

  /// Set by a format that records them.
  std::string layout;
  std::optional<DType> dtype;
  std::map<std::string, std::string> digests;
  std::string architecture;  ///< The text of an architecture file.

  /// For a format that keeps the model's settings among its weights: those, as the text of a
  /// config.json. It counts only where `config_path` is empty.
  std::string embedded_config;

  /// The format pads the vocabulary to some multiple of its own; rows past the config's are
  /// dropped.
  bool pads_vocabulary = false;

  /// Its tensors are to be added to those of another checkpoint.
  bool is_diff = false;

  std::vector<std::string> skipped;     ///< Stored objects that are not weights.
  std::vector<std::string> other_sets;  ///< Other weights in the folder, by the name to pass.
};

/// Throws unless the boxes lie inside `shape`, and cover each of its elements exactly once.
void check_tiling(const Dims& shape, std::vector<Box> boxes);

}  // namespace tpload
