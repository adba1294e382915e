#pragma once

#include <cstdio>
#include <cstdlib>

#include "core/text.h"

namespace tpload::stand_in {

inline constexpr int kMisuseStatus = 86;

/// Ends the process. An error code could be dropped by a destructor, or be mistaken for the failure
/// that a test expects.
template <class... Parts>
[[noreturn]] void misuse(const Parts&... parts) {
  std::fputs(cat("stand-in: misuse: ", parts..., "\n").c_str(), stderr);
  std::_Exit(kMisuseStatus);
}

}  // namespace tpload::stand_in
