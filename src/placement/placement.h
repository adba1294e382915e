#pragma once

#include <tpload/options.h>

#include "checkpoint/checkpoint.h"
#include "placement/mesh.h"
#include "placement/slicing.h"

namespace tpload {

struct PlacedTensor {
  DType dtype = DType::uint8;
  std::shared_ptr<const Slicing> slicing;  ///< Tensors of one shape and rule share theirs.
  std::vector<int> stages;                 ///< In order.
};

/// Which rank wants which box of each tensor, and in what dtype. Every rank computes the same one.
struct Placement {
  Mesh mesh;
  std::optional<DType> model_dtype;
  std::vector<PlacedTensor> tensors;  ///< In the order of the checkpoint's.

  bool holds(int rank, std::size_t tensor) const;

  /// The shape of a rank's tensor, padding included.
  const Dims& shape(int rank, std::size_t tensor) const {
    return tensors[tensor].slicing->shapes[mesh.tp_index_of(rank)];
  }

  int64_t bytes_placed(int rank) const;
};

/// The mesh that the options ask of a job with this many ranks.
Mesh mesh_for_job(const Options& options, int ranks);

/// Refuses a mesh that the model cannot be divided over, and lists those that work.
Placement place(const Checkpoint& checkpoint, const Mesh& mesh, const Options& options);

}  // namespace tpload
