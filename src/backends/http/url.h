#pragma once

#include <string>
#include <string_view>

namespace tpload::http {

/// With all but letters, digits and "-._~" percent-encoded.
std::string escaped(std::string_view text);
std::string unescaped(std::string_view text);

/// `escaped`, but its slashes stay.
std::string escaped_path(std::string_view path);

std::string without_last_slashes(std::string text);

struct UrlParts {
  std::string origin;  ///< The scheme, the host, and the port unless it is the usual one.
  std::string path;
  std::string query;
  std::string user;
  std::string password;
};

/// Throws, without the text, if it is no URL.
UrlParts split_url(const std::string& url);

}  // namespace tpload::http
