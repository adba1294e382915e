#include "scripted_client.h"

#include <algorithm>
#include <deque>

#include "backends/http/client.h"
#include "core/text.h"

namespace tpload::http {
namespace {

thread_local std::deque<std::string> script;

}  // namespace

void script_replies(std::vector<std::string> replies) { script = {replies.begin(), replies.end()}; }

Reply send_once(const Request& request) {
  Reply reply{.url = request.url, .status = 404};
  if (script.empty()) return reply;
  const std::string text = std::move(script.front());
  script.pop_front();
  const std::size_t gap = std::min(text.find("\n\n"), text.size());
  const std::string body = text.substr(std::min(gap + 2, text.size()));
  reply.status = parse_integer(text.substr(0, 3)).value_or(200);
  for (const std::string& line : split_text(text.substr(0, gap), '\n')) reply.take_header(line);
  if (!request.place_body || !reply.succeeded()) {
    reply.text = body;
    return reply;
  }
  const std::span<std::byte> place = request.place_body(reply);
  reply.overflowed = body.size() > place.size();
  reply.placed = std::min(std::ssize(body), std::ssize(place));
  std::ranges::copy(std::as_bytes(std::span(body).first(reply.placed)), place.begin());
  return reply;
}

int64_t bytes_received() { return 0; }

/// One attempt, since a second would come after a pause.
double number_setting(const char* /*variable*/, double /*otherwise*/) { return 1; }

}  // namespace tpload::http
