#pragma once

#include "operations/transfer/transfer.h"
#include "pipeline/live/offer.h"

namespace tpload {

/// What the ranks of a transfer settle on. They may belong to different programs, so each gives
/// only the options that it cares about.
struct Terms {
  Options options;
  Recipient recipient;  ///< With no slots on a rank that wants nothing.
  bool someone_wants = false;
  bool someone_goes_on = false;
  bool serves_an_engine = false;

  /// Of all that a schedule depends on, on all ranks. Addresses are no part of it.
  std::uint64_t key = 0;
};

/// Collective.
Terms agree_on_terms(Job& job, const Party& party, const Offer& offer, const Options& options);

}  // namespace tpload
