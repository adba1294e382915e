#pragma once

#include <tpload/report.h>

#include <any>

#include "api/slot.h"
#include "job/job.h"
#include "load/caller.h"

namespace tpload {

struct FillRequest {
  Recipient recipient;

  /// Makes a contiguous tensor for a slot that has no storage, and returns its address. `gpu` is -1
  /// for host memory. The dtype is the slot's, unless its module is protected.
  std::function<std::byte*(std::size_t slot, DType dtype, int gpu)> allocate;

  /// Keeps all the tensors alive. It is leaked if a failure leaves something writing to them.
  std::any owner;

  Caller caller;
};

struct Filled {
  Report report;

  /// By slot: the slot through which it was filled, which for a tied one may be an earlier one.
  std::vector<std::optional<std::size_t>> leaders;

  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

/// Collective, inside `Job::run`. Loads a checkpoint into the caller's tensors.
Filled fill(Job& job, const std::string& path, Options options, FillRequest request);

}  // namespace tpload
