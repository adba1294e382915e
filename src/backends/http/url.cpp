#include "backends/http/url.h"

#include <curl/curl.h>

#include <memory>

#include "core/errors.h"
#include "core/lists.h"

namespace tpload::http {
namespace {

using CurlText = std::unique_ptr<char, decltype(&curl_free)>;

}  // namespace

std::string escaped(std::string_view text) {
  if (text.empty()) return "";
  const CurlText result(curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())),
                        curl_free);
  if (!result) throw std::bad_alloc();
  return result.get();
}

std::string unescaped(std::string_view text) {
  if (text.empty()) return "";
  int length = 0;
  const CurlText result(
      curl_easy_unescape(nullptr, text.data(), static_cast<int>(text.size()), &length), curl_free);
  if (!result) throw std::bad_alloc();
  return {result.get(), static_cast<std::size_t>(length)};
}

std::string escaped_path(std::string_view path) {
  return join(transformed(split_text(path, '/'), escaped), "/");
}

std::string without_last_slashes(std::string text) {
  while (text.ends_with('/')) text.pop_back();
  return text;
}

UrlParts split_url(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  const std::string spaceless = join(split_text(url, ' '), "%20");
  if (curl_url_set(parsed.get(), CURLUPART_URL, spaceless.c_str(), 0) != CURLUE_OK)
    throw refusal(in_quotes(url), " is no URL; write it as https://host/path");
  const auto part = [&](CURLUPart which, unsigned flags = 0) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, flags);
    const CurlText owner(text, curl_free);
    return std::string(text != nullptr ? text : "");
  };
  const std::string port = part(CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
  return {cat(part(CURLUPART_SCHEME), "://", part(CURLUPART_HOST), port.empty() ? "" : ":", port),
          part(CURLUPART_PATH), part(CURLUPART_QUERY), part(CURLUPART_USER, CURLU_URLDECODE),
          part(CURLUPART_PASSWORD, CURLU_URLDECODE)};
}

}  // namespace tpload::http
