#pragma once

#include "core/short_list.h"
#include "placement/device_map.h"
#include "placement/division.h"
#include "placement/dtype_policy.h"
#include "placement/mesh.h"

namespace tpload {

struct PlacedTensor {
  std::size_t stored = 0;  ///< Into the checkpoint's tensors.
  DType dtype = DType::uint8;
  std::shared_ptr<const Slicing> slicing;  ///< Tensors of one shape and rule share theirs.
  ShortList<int> stages;                   ///< Of the mesh, in order. Only a tie has several.
  ShortList<Home> homes;                   ///< Where each of those stages keeps it.

  /// If it goes to disk: the names by which the model asks for it, more than one for a tie.
  std::vector<std::string> names_on_disk;
};

/// Which rank wants which box of each tensor, and in what dtype. Every rank computes the same one.
/// A process that holds all of a map's stages is a mesh of one rank, whose tensors differ in home.
struct Placement {
  Mesh mesh;
  std::optional<DType> model_dtype;

  /// One for each of the checkpoint's, in order, unless it follows a caller's tensors: those may
  /// leave some out, and want others twice.
  std::vector<PlacedTensor> tensors;
  bool follows_caller = false;

  DeviceMap device_map;

  /// The bytes on each home's fullest rank, with the buffers that the model makes itself.
  std::map<Home, int64_t> usage;

  std::vector<std::string> warnings;

  /// True also for a tensor that the rank keeps on disk.
  bool holds(int rank, std::size_t tensor) const { return home(rank, tensor).has_value(); }

  /// Empty if the rank does not hold the tensor.
  std::optional<Home> home(int rank, std::size_t tensor) const;

  /// Whether any tensor goes to disk.
  bool offloads() const;

  /// The shape of a rank's tensor, padding included.
  const Dims& shape(int rank, std::size_t tensor) const {
    return tensors[tensor].slicing->shapes[mesh.tp_index_of(rank)];
  }

  /// The same as a dense tensor, in its dtype.
  View view(int rank, std::size_t tensor) const {
    return View::dense(Box::whole(shape(rank, tensor)), tensors[tensor].dtype);
  }

  int64_t bytes_placed(int rank) const;

  /// `bytes_placed` for each seat of the mesh, in one walk over the tensors.
  std::vector<int64_t> bytes_by_seat() const;
};

/// The options of the same names.
struct MeshSettings {
  std::optional<int> tp;
  std::optional<int> pp;
  int dp = 1;
};

struct PlaceRequest {
  MeshSettings mesh;
  Division division;
  DTypeSettings dtypes;
  MapRequest map;
  std::map<std::size_t, Declared> declared;  ///< By tensor of the checkpoint.
};

/// Gives the budgets of a map that is to fill whatever is free.
using FreeBudgets = std::function<Budgets(const Mesh&)>;

/// For a caller's tensors, whose names tell a rank's stage, so that of the mesh only tp counts.
int callers_tp(const MeshSettings& given, int ranks);

/// Chooses the mesh that is asked of a job with this many ranks, or of any job if that is empty,
/// and places the checkpoint on it. Refuses a mesh that the model cannot be divided over, and
/// budgets that it does not fit. By default, layers are dealt evenly over the mesh's stages. It
/// settles the map's `one_process` and `budgets`.
Placement place(const Checkpoint& checkpoint, PlaceRequest& request, std::optional<int> ranks,
                const FreeBudgets& free_budgets = {});

}  // namespace tpload
