#pragma once

#include "checkpoint/checkpoint.h"
#include "job/job.h"
#include "operations/verify/values.h"

namespace tpload {

struct Finding {
  std::string kind;    ///< docs/reshard.md lists them.
  std::string tensor;  ///< Empty if it is about no one tensor.
  std::string message;
  std::optional<Difference> difference;
};

/// Every rank gets the same one.
struct Verdict {
  int64_t tensors = 0;
  int64_t digests_checked = 0;
  std::vector<Finding> errors;
  std::vector<Finding> warnings;
};

/// Adds the warnings about what was taken for the checkpoint's tensors.
void add_opening_warnings(const Checkpoint& checkpoint, Verdict& verdict);

/// Collective. Reads all of a checkpoint, and checks its recorded digests, its values and its
/// replicas. A checkpoint that cannot be opened or read throws.
Verdict verify_checkpoint(Job& job, const std::string& path, const Options& options);

/// Collective. Compares two checkpoints' Hugging Face tensors, bit for bit.
Verdict compare_checkpoints(Job& job, const std::string& path, const std::string& other_path,
                            const Options& options);

}  // namespace tpload
