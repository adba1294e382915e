#pragma once

#include "checkpoint/assembly.h"
#include "job/job.h"
#include "pipeline/fitting/slot.h"

namespace tpload {

/// What a model's own loader is told of the checkpoint.
struct Listing {
  const std::vector<LogicalTensor>& tensors;

  /// By tensor: what it is called without wrappers, and by the architecture, where that differs.
  std::vector<std::vector<std::string>> other_names;

  /// Whether it is a dump of a model's memory, and not what the model's library would save. Then a
  /// tensor that has one of the model's names needs no conversion.
  bool is_as_held = false;
};

/// And what that loader answers.
struct Adaptation {
  std::vector<Assembly> assemblies;
  std::vector<Slot> slots;  ///< They replace the recipient's.
};

/// Collective. Asks `recipient.adapt`, and changes both to suit. Every rank gets the assemblies of
/// all, since their stages may need different ones. Optional modules for which no rank has a use
/// are skipped. Returns what `assemble` does.
std::optional<Disassembly> adapt(Job& job, Checkpoint& checkpoint, Recipient& recipient);

}  // namespace tpload
