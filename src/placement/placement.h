#pragma once

#include <tpload/options.h>

#include "checkpoint/checkpoint.h"
#include "placement/device_map.h"
#include "placement/mesh.h"
#include "placement/slicing.h"

namespace tpload {

struct PlacedTensor {
  DType dtype = DType::uint8;
  std::shared_ptr<const Slicing> slicing;  ///< Tensors of one shape and rule share theirs.
  std::vector<int> stages;                 ///< Of the mesh, in order. Only a tie has several.
  std::vector<Home> homes;                 ///< Where each of those stages keeps it.

  /// If it goes to disk: the names by which the model asks for it, more than one for a tie.
  std::vector<std::string> names_on_disk;
};

/// Which rank wants which box of each tensor, and in what dtype. Every rank computes the same one.
/// A process that holds all of a map's stages is a mesh of one rank, whose tensors differ in home.
struct Placement {
  Mesh mesh;
  std::optional<DType> model_dtype;
  std::vector<PlacedTensor> tensors;  ///< In the order of the checkpoint's.

  DeviceMap device_map;

  /// The bytes on each home's fullest rank, with the buffers that the model makes itself.
  std::map<Home, int64_t> usage;

  std::vector<std::string> warnings;

  /// True also for a tensor that the rank keeps on disk.
  bool holds(int rank, std::size_t tensor) const;

  /// Empty if the rank does not hold the tensor.
  std::optional<Home> home(int rank, std::size_t tensor) const;

  /// Whether any tensor goes to disk.
  bool offloads() const;

  /// The shape of a rank's tensor, padding included.
  const Dims& shape(int rank, std::size_t tensor) const {
    return tensors[tensor].slicing->shapes[mesh.tp_index_of(rank)];
  }

  int64_t bytes_placed(int rank) const;

  /// `bytes_placed` for each seat of the mesh, in one walk over the tensors.
  std::vector<int64_t> bytes_by_seat() const;
};

/// The mesh that the options ask of a job with this many ranks, or of any job if that is empty.
/// It settles `request.one_process`.
Mesh choose_mesh(const Options& options, std::optional<int> ranks, MapRequest& request);

/// Refuses a mesh that the model cannot be divided over, and budgets that it does not fit. By
/// default, layers are dealt evenly over the mesh's stages.
Placement place(const Checkpoint& checkpoint, const Mesh& mesh, const Options& options,
                const MapRequest& request = {});

}  // namespace tpload
