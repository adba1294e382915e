#include "core/address.h"

#include <algorithm>

#include "core/errors.h"

namespace tpload {
namespace {

constexpr std::string_view kAfterScheme = "://";

}  // namespace

bool is_address(std::string_view path) {
  const std::size_t end = path.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789");
  return end > 0 && end < path.size() && path.substr(end).starts_with(kAfterScheme);
}

std::string without_secrets(std::string_view text) {
  std::string safe;
  for (std::size_t at = 0; (at = text.find(kAfterScheme)) != std::string_view::npos;) {
    const std::string_view before = text.substr(0, at);
    safe += text.substr(0, at + kAfterScheme.size());
    text.remove_prefix(at + kAfterScheme.size());
    // There, '@' starts a revision.
    if (before.ends_with("hf")) continue;
    const std::size_t user_end = text.substr(0, text.find_first_of("/? ")).rfind('@');
    if (user_end != std::string_view::npos) text.remove_prefix(user_end + 1);
    // There, '?' may be part of a key.
    if (before.ends_with("s3")) continue;
    const std::size_t query = text.find('?');
    if (query >= text.find(kAfterScheme) && text.find(kAfterScheme) != std::string_view::npos)
      continue;
    if (query == std::string_view::npos) break;
    const std::size_t end = std::min(text.find_first_of(" \n'", query), text.size());
    // A question mark alone ends a sentence.
    safe += text.substr(0, end == query + 1 ? end : query);
    text.remove_prefix(end);
  }
  return safe += text;
}

void require_local(const std::string& path) {
  if (!is_address(path)) return;
  throw refusal(printable(path), ": tpload writes only to local folders; name one, and upload it");
}

}  // namespace tpload
