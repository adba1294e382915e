#pragma once

#include <cstddef>
#include <string_view>

#include "core/arithmetic.h"
#include "core/errors.h"

// docs/formats.md lists these, and the limits of each format's own.

namespace tpload {

/// The largest real checkpoints have up to 200,000 tensors, over a few hundred files.
inline constexpr std::size_t kMostTensors = 1'000'000;
inline constexpr std::size_t kMostTensorsInFile = 250'000;

/// Of a tensor or of a file.
inline constexpr std::size_t kLongestName = 1024;

/// With strides of 0, a tiny file could stand for terabytes.
inline constexpr int64_t kMostExpansion = kGiB;

inline constexpr std::size_t kMostSkippedListed = 10'000;

template <class Limit>
Error over_limit(const Limit& limit, std::string_view what,
                 std::string_view remedy = "it is damaged, or no model's checkpoint") {
  return failure("is over tpload's limit of ", limit, ' ', what, "; ", remedy);
}

inline void check_name_length(std::string_view name) {
  if (name.size() > kLongestName) throw over_limit(kLongestName, "bytes for a name");
}

inline void check_tensors_in_file(std::size_t count) {
  if (count > kMostTensorsInFile) {
    throw over_limit(kMostTensorsInFile, "tensors in a file", "save them in several files");
  }
}

}  // namespace tpload
