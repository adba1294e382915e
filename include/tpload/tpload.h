#pragma once

#include <ATen/core/Tensor.h>
#include <mpi.h>
#include <tpload/error.h>
#include <tpload/options.h>
#include <tpload/report.h>

#include <filesystem>
#include <map>
#include <string>

namespace tpload {

/// One rank's tensors. Each is contiguous and owns its memory; tied names share one tensor.
struct Weights {
  using Map = std::map<std::string, at::Tensor>;  // at::Tensor is torch::Tensor.

  Map tensors;
  Report report;

  /// Throws an Error that offers the nearest names.
  const at::Tensor& at(const std::string& name) const;

  bool contains(const std::string& name) const { return tensors.contains(name); }
  std::size_t size() const { return tensors.size(); }
  Map::const_iterator begin() const { return tensors.begin(); }
  Map::const_iterator end() const { return tensors.end(); }
};

/// Loads this rank's slices of a checkpoint: a folder, a file, an index, or a model id in the local
/// Hugging Face cache. Collective over `comm`; MPI stays the caller's to start and to end. A
/// failure on any rank is thrown on all, as the same Error.
Weights load(const std::filesystem::path& checkpoint, const Options& options, MPI_Comm comm);

/// The same for this process alone. It makes no MPI call.
Weights load(const std::filesystem::path& checkpoint, const Options& options = {});

}  // namespace tpload
