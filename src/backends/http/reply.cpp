#include "backends/http/client.h"

namespace tpload::http {

void Reply::take_header(std::string_view line) {
  if (line.starts_with("HTTP/")) headers.clear();
  const std::size_t colon = line.find(':');
  const std::size_t begin = line.find_first_not_of(" \t\r\n", colon + 1);
  if (colon == std::string_view::npos || begin == std::string_view::npos) return;
  std::string name(line.substr(0, colon));
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  headers[name] = line.substr(begin, line.find_last_not_of(" \t\r\n") + 1 - begin);
}

std::string Reply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

}  // namespace tpload::http
