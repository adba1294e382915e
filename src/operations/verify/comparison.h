#pragma once

#include <mutex>

#include "operations/verify/values.h"
#include "pipeline/move/band_stream.h"

namespace tpload {

/// Compares boxes of pairs of tensors. Every rank makes the same calls, and they share the work.
class Comparison {
 public:
  struct Side {
    Mover* mover = nullptr;
    const LogicalTensor* tensor = nullptr;
  };

  Comparison(Job& job, int64_t staging, std::size_t pairs);

  /// `pair` is below `pairs`. The tensors live until `finish`.
  void add(std::size_t pair, Side a, Side b, const Box& box);

  /// Collective. By pair.
  std::vector<Difference> finish();

 private:
  Job& job_;
  std::mutex mutex_;
  std::vector<Difference> differences_;
  BandStream stream_;
};

/// "3 of 96 elements, by at most 0.005".
std::string describe(const Difference& difference, int64_t elements);

}  // namespace tpload
