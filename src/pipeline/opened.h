#pragma once

#include "pipeline/live/inventory.h"
#include "pipeline/move/mover.h"
#include "pipeline/report/report.h"

namespace tpload {

/// What an operation adds to the options.
struct Opening {
  LayoutChoice choose_layout;
  Caller caller;
  std::string output_folder;  ///< One that it is yet to make, where the trace may go too.
};

/// The results of the pipeline's first steps, agree and open, which every operation on weights
/// takes. A later step is given only the members that it uses.
struct Opened {
  /// Collective, inside `Job::run`. Checks the options, chooses this rank's GPU, and reads the
  /// headers.
  Opened(Job& job, const std::string& path, const Options& options, const Opening& opening = {});

  /// The same for the source of a transfer, whose ranks have settled their options. It takes the
  /// inventory unless there is one.
  Opened(Job& job, const Offer& offer, std::optional<Inventory>& inventory, const Options& options,
         const Opening& opening);

  Hardware hardware;
  Journal journal;
  JobStorage storage;
  std::shared_ptr<Checkpoint> shared_checkpoint;
  Checkpoint& checkpoint = *shared_checkpoint;
  Mover mover;
};

}  // namespace tpload
