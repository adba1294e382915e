#include "placement/placement.h"

#include "core/errors.h"
#include "placement/division.h"
#include "placement/dtype_policy.h"

namespace tpload {
bool Placement::holds(int rank, std::size_t tensor) const {
  return std::ranges::binary_search(tensors[tensor].stages, mesh.stage_of(rank)) &&
         tensors[tensor].slicing->is_held_by(mesh.tp_index_of(rank));
}

int64_t Placement::bytes_placed(int rank) const {
  int64_t bytes = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (holds(rank, i)) bytes += shape(rank, i).product() * width(tensors[i].dtype);
  }
  return bytes;
}

Mesh mesh_for_job(const Options& options, int ranks) {
  const Mesh mesh{options.tp.value_or(std::max(1, ranks / options.dp)), 1, options.dp};
  const int64_t needed = int64_t{mesh.tp} * mesh.pp * mesh.dp;
  if (needed != ranks) {
    throw refusal("tp ", mesh.tp, " x dp ", mesh.dp, " needs ", counted(needed, "rank"),
                  ", but the job has ", ranks, "; start it with `mpirun -np ", needed,
                  "`, or change the mesh");
  }
  return mesh;
}

Placement place(const Checkpoint& checkpoint, const Mesh& mesh, const Options& options) {
  const DTypePolicy policy(checkpoint, options);
  Placement placement{mesh, policy.model_dtype()};
  placement.tensors.reserve(checkpoint.tensors.size());
  const auto slicings = divide_tensors(checkpoint, mesh.tp, options);
  for (std::size_t i = 0; i < slicings.size(); ++i) {
    placement.tensors.push_back({policy.of(checkpoint.tensors[i]), slicings[i], {0}});
  }
  return placement;
}

}  // namespace tpload
