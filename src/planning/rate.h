#pragma once

#include <string>
#include <string_view>

namespace tpload {

/// Bytes per second, from text such as "25GB/s" or "400Gbit/s". It refuses a bare number, and a
/// unit that leaves open whether it means bits or bytes.
double parse_rate(std::string_view text);

/// "50 GB/s".
std::string format_rate(double bytes_per_second);

}  // namespace tpload
