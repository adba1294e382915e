#pragma once

#include <string>
#include <string_view>

namespace tpload {

/// Whether it starts as "s3://" does, and so is no path of this host.
bool is_address(std::string_view path);

/// `text` without the user, the password and the query of any URL in it.
std::string without_secrets(std::string_view text);

/// Refuses an address where something is to be written.
void require_local(const std::string& path);

}  // namespace tpload
