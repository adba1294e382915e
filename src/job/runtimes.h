#pragma once

#include <memory>
#include <string>

#include "job/gpu_runtime.h"
#include "job/mpi_runtime.h"

// MPI and CUDA live in libraries of their own, opened on demand: a login node may have neither.

namespace tpload {

MpiRuntime& load_mpi_runtime();

struct GpuSupport {
  GpuRuntime* runtime = nullptr;  ///< Null if no GPU can be used.
  std::string why_not;
  bool gpu_present = false;  ///< It may be, and still be of no use to a CPU-only build.
};

GpuSupport find_gpu_support();

/// For a process that loads no torch: the NCCL to open with the GPU path. Call it before any
/// thread.
void choose_nccl(std::string library);

/// For a process whose torch could not hold a GPU's tensors.
void forgo_gpus();

/// The ranks that mpirun or srun started; null for a lone process. Refuses a launch whose tasks
/// cannot reach each other.
std::unique_ptr<Peers> connect_launched_ranks(double timeout_seconds);

}  // namespace tpload
