#pragma once

#include "operations/load/load.h"
#include "pipeline/live/offer.h"

namespace tpload {

/// One rank's side of a transfer. It may hold, want, do both, or neither.
struct Party {
  std::vector<Slot> source;
  std::shared_ptr<const Origin> origin;  ///< If the source is what a load returned.
  std::string config;                    ///< The text of the model's config.json, if it is known.
  std::any owner;                        ///< Keeps the source alive.

  std::optional<Recipient> target;

  /// Whether it will call again: an engine takes several transfers to load.
  bool goes_on = false;

  /// An engine takes tensors as transformers saves them, and in the end needs all of the model's.
  bool is_engine = false;
};

struct Transferred {
  std::optional<Filled> filled;  ///< Empty if no rank had a target.
  bool someone_goes_on = false;
};

/// Collective, inside a `Job::run` whose aftermath is `kTargetsUntouched` at first. The ranks need
/// not give the same options.
Transferred transfer_weights(Job& job, const Party& party, const Options& options,
                             const Caller& caller);

/// Frees what outlasts a call: the schedules of transfers, and the NCCL communicator.
void drop_what_is_kept();

}  // namespace tpload
