#pragma once

#include <functional>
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

struct Product;

/// A box of a tensor, where it lies in a file.
struct Piece {
  int file = 0;  ///< An index into the catalog's files.
  View view;
  RowShuffle shuffle;

  /// If there are any, the piece is their sum. Each covers its box, and `view` only gives that box
  /// and the dtype, fp32.
  std::vector<Piece> terms;

  /// These are added after the terms, of which there is then at least one. Each covers the box too.
  std::vector<Product> products;

  /// What it is multiplied by, as any term but the first.
  float scale = 1;

  /// Whether it must be put together on reading, rather than just copied.
  bool is_composed() const { return shuffle || !terms.empty(); }

  /// The bytes to read for each element. Factors, which many elements share, do not count.
  int64_t stored_width() const;

  /// Visits every file that it draws on, some of them more than once.
  template <class Visit>
  void for_each_file(const Visit& visit) const;

  auto fields() { return std::tie(file, view, shuffle, terms, products, scale); }
};

/// One matrix of a product, as layers that each have the product's box. Their strides are 0 along
/// all axes but one, so a layout moves them as it moves any other piece.
struct ProductFactor {
  Piece first_layer;
  int64_t layer_stride = 0;  ///< In bytes.

  auto fields() { return std::tie(first_layer, layer_stride); }
};

/// A low-rank matrix: at each element, `scale` times the sum of left times right over the layers.
/// Its box is longer than 1 on at most two axes.
struct Product {
  ProductFactor left;
  ProductFactor right;
  int64_t layers = 0;
  float scale = 1;

  auto fields() { return std::tie(left, right, layers, scale); }
};

template <class Visit>
void Piece::for_each_file(const Visit& visit) const {
  visit(file);
  for (const Piece& term : terms) visit(term.file);
  for (const Product& product : products) {
    visit(product.left.first_layer.file);
    visit(product.right.first_layer.file);
  }
}

/// Gives a part of a piece that is no sum other coordinates; empty if it takes nothing of it.
using PieceMove = std::function<std::optional<Piece>(const Piece&)>;

/// Moves any piece: a sum with all its terms and factors.
std::optional<Piece> moved_with_terms(const Piece& piece, const PieceMove& move);

/// Its pieces cover its shape exactly once, and lie inside their files.
struct StoredTensor {
  std::string name;
  DType dtype = DType::uint8;
  Dims shape;
  std::vector<Piece> pieces;

  auto fields() { return std::tie(name, dtype, shape, pieces); }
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

  /// The settings that Megatron keeps among its weights, as JSON. They are the first file's.
  std::string megatron_args;
  std::map<std::string, int> varying_args;  ///< Each with a file in which it has another value.

  /// The format pads the vocabulary to some multiple of its own; rows past the config's are
  /// dropped.
  bool pads_vocabulary = false;

  /// One rank's files, from a format that records no whole shapes: there may have been more ranks.
  bool may_be_one_slice = false;

  /// Its tensors are to be added to those of another checkpoint.
  bool is_diff = false;

  std::vector<std::string> skipped;     ///< Stored objects that are not weights.
  std::vector<std::string> other_sets;  ///< Other weights in the folder, by the name to pass.
};

/// Throws unless the boxes lie inside `shape`, and cover each of its elements exactly once.
void check_tiling(const Dims& shape, std::vector<Box> boxes);

}  // namespace tpload
