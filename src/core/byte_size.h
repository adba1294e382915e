#pragma once

#include <string>
#include <string_view>

#include "core/arithmetic.h"

namespace tpload {

/// A bare number of bytes, or accelerate's spellings: KiB, MiB and GiB in any letter case; KB, MB
/// and GB, where a final lower-case b means bits.
int64_t parse_byte_size(std::string_view text);

/// "1.50 GiB".
std::string format_byte_size(int64_t bytes);

}  // namespace tpload
