#pragma once

#include <ATen/core/Tensor.h>
#include <mpi.h>
#include <tpload/error.h>
#include <tpload/options.h>
#include <tpload/plan.h>
#include <tpload/report.h>

#include <filesystem>
#include <map>
#include <memory>
#include <string>

// A call that takes an MPI_Comm is collective over it, and a failure on any rank is thrown on all,
// as the same Error. MPI stays the caller's to start and to end. Without an MPI_Comm, a call is for
// this process alone, and makes no MPI call.
//
// A checkpoint is a folder, a file or an index, by its path or at an address such as "s3://..."; or
// a model id in the local Hugging Face cache.

namespace tpload {

using TensorMap = std::map<std::string, at::Tensor>;  // at::Tensor is torch::Tensor.

struct Origin;

/// One rank's tensors. Each is contiguous and owns its memory; tied names share one tensor.
struct Weights {
  TensorMap tensors;
  Report report;
  DeviceMap device_map;                  ///< The tensors of modules on "disk" are not in `tensors`.
  std::shared_ptr<const Origin> origin;  ///< What they are slices of, for `save`.

  /// Throws an Error that offers the nearest names.
  const at::Tensor& at(const std::string& name) const;

  bool contains(const std::string& name) const { return tensors.contains(name); }
  std::size_t size() const { return tensors.size(); }
  TensorMap::const_iterator begin() const { return tensors.begin(); }
  TensorMap::const_iterator end() const { return tensors.end(); }
};

/// Loads this rank's slices of a checkpoint.
Weights load(const std::filesystem::path& checkpoint, const Options& options, MPI_Comm comm);
Weights load(const std::filesystem::path& checkpoint, const Options& options = {});

enum class Match : std::uint8_t {
  exact,    ///< A missing or an unexpected tensor is an error.
  partial,  ///< They are left alone, and named in the report's warnings.
};

/// Fills the caller's tensors in place, in their own dtypes, strides and devices. Each has the
/// shape of this rank's slice, or of the whole tensor. If any does not fit, the Error lists them
/// all, and nothing is written.
Report load_into(const TensorMap& tensors, const std::filesystem::path& checkpoint,
                 const Options& options, MPI_Comm comm, Match match = Match::exact);
Report load_into(const TensorMap& tensors, const std::filesystem::path& checkpoint,
                 const Options& options = {}, Match match = Match::exact);

/// A `torch::nn::Module`. As a concept, it spares other callers the headers of torch::nn.
template <class T>
concept TorchModule = requires(const T& module) {
  module.named_parameters();
  module.named_buffers();
};

/// A module's parameters and buffers, by name.
template <TorchModule Module>
TensorMap tensors_of(const Module& module) {
  TensorMap tensors;
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : named) {
      if (item.value().defined()) tensors.emplace(item.key(), item.value());
    }
  }
  return tensors;
}

template <TorchModule Module>
Report load_into(const Module& module, const std::filesystem::path& checkpoint,
                 const Options& options, MPI_Comm comm, Match match = Match::exact) {
  return load_into(tensors_of(module), checkpoint, options, comm, match);
}

template <TorchModule Module>
Report load_into(const Module& module, const std::filesystem::path& checkpoint,
                 const Options& options = {}, Match match = Match::exact) {
  return load_into(tensors_of(module), checkpoint, options, match);
}

/// What a rank holds in a transfer: nothing, what `load` returned, or whole tensors.
struct Source {
  Source() = default;
  Source(const Weights& weights) : tensors(weights.tensors), origin(weights.origin) {}

  /// With the text of the model's config.json, a target may be a tp slice or in another layout.
  Source(TensorMap whole, std::string config_json = "")
      : tensors(std::move(whole)), config(std::move(config_json)) {}

  template <TorchModule Module>
  Source(const Module& module, std::string config_json = "")
      : Source(tensors_of(module), std::move(config_json)) {}

  TensorMap tensors;
  std::shared_ptr<const Origin> origin;
  std::string config;
};

/// Fills each rank's target, as `load_into` would, from the sources of all. Either may be empty.
/// Slices are by a rank's place among those that have a target. An Error's last line says whether
/// anything was written. A call with the same tensors as an earlier one reuses its schedule.
Report transfer(const Source& source, const TensorMap& target, const Options& options,
                MPI_Comm comm, Match match = Match::exact);

template <TorchModule Module>
Report transfer(const Source& source, const Module& target, const Options& options, MPI_Comm comm,
                Match match = Match::exact) {
  return transfer(source, tensors_of(target), options, comm, match);
}

/// Frees what transfers keep: their schedules, and an NCCL communicator. It is not collective.
void disconnect();

/// What to do with a folder that already holds something.
enum class Existing : std::uint8_t { refuse, replace };

/// Writes every rank's tensors, with their present values, as a checkpoint that loads at any mesh.
/// The ranks are those that loaded them. Of the options, it takes `staging`, `timeout`,
/// `cuda_stream` and `on_progress`. Returns warnings, which name the source's files that it left.
std::vector<std::string> save(const Weights& weights, const std::filesystem::path& folder,
                              const Options& options, MPI_Comm comm,
                              Existing existing = Existing::refuse);
std::vector<std::string> save(const Weights& weights, const std::filesystem::path& folder,
                              const Options& options = {}, Existing existing = Existing::refuse);

}  // namespace tpload
