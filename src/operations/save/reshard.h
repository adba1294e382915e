#pragma once

#include <tpload/report.h>

#include "job/job.h"
#include "placement/mesh.h"

namespace tpload {

struct ReshardTarget {
  enum class Format : std::uint8_t { ranks, hf, meta };

  std::string folder;
  Format format = Format::ranks;
  int64_t max_shard_bytes = 5'000'000'000;  ///< Of a Hugging Face file's tensors.
  bool force = false;
};

struct Resharded {
  Mesh mesh;
  int64_t tensors = 0;
  int64_t files = 0;
  int64_t bytes = 0;
  Report report;  ///< Of the job's ranks; `bytes_placed` is what each wrote.
};

/// Collective. The options' mesh describes the result. Each file has one writer, so a job may have
/// any number of ranks, and needs no file system that lets several write to one file.
Resharded reshard(Job& job, const std::string& path, const Options& options,
                  const ReshardTarget& target);

}  // namespace tpload
