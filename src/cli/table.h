#pragma once

#include <string>
#include <vector>

namespace tpload {

using Table = std::vector<std::vector<std::string>>;

/// Left-aligned columns, one line for each row.
std::string format_table(const Table& rows);

}  // namespace tpload
