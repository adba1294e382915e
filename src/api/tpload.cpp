#include <ATen/ops/from_blob.h>
#include <tpload/tpload.h>

#include "core/errors.h"
#include "device/scalar_type.h"
#include "load/loader.h"
#include "transport/mpi/mpi_peers.h"

namespace tpload {
namespace {

at::Tensor as_tensor(const HeldTensor& held) {
  if (const auto* tensor = std::any_cast<at::Tensor>(&held.allocation.owner)) return *tensor;
  const at::IntArrayRef shape(held.type.shape.begin(), held.type.shape.end());
  return at::from_blob(
      held.allocation.data, shape, [owner = held.allocation.owner](void*) {},
      at::TensorOptions().dtype(scalar_type(held.type.dtype)).device(at::kCPU));
}

Weights load_on(std::unique_ptr<Peers> peers, const std::string& path, const Options& options) {
  Weights weights;
  Job job(std::move(peers), options.timeout, {options.on_progress});
  job.run([&] {
    Loader loader(job, path, options);
    loader.load();
    for (const HeldTensor& held : loader.held()) {
      const LogicalTensor& stored = loader.checkpoint().tensors[held.index];
      const at::Tensor& tensor = weights.tensors[stored.name] = as_tensor(held);
      for (const auto& tie : stored.ties) weights.tensors[tie.name] = tensor;
    }
    weights.report = loader.report();
  });
  return weights;
}

}  // namespace

const at::Tensor& Weights::at(const std::string& name) const {
  if (const auto found = tensors.find(name); found != tensors.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const auto& entry : tensors) names.push_back(entry.first);
  throw refusal("this rank holds no tensor ", in_quotes(name), suggest(name, std::move(names)));
}

Weights load(const std::filesystem::path& checkpoint, const Options& options, MPI_Comm comm) {
  return load_on(connect_mpi(comm, usable_timeout(options.timeout)), checkpoint, options);
}

Weights load(const std::filesystem::path& checkpoint, const Options& options) {
  return load_on(nullptr, checkpoint, options);
}

}  // namespace tpload
