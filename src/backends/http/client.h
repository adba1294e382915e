#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace tpload::http {

/// Who is asking. Only the origin of the request's own URL gets to see it.
struct Identity {
  std::vector<std::string> headers;
  std::string user;
  std::string password;
  std::string signing_scope;  ///< For AWS, with the two above as the key: "region:service".
};

struct Reply {
  std::string url;  ///< After redirects. It may be signed: never show it.
  long status = 0;
  std::map<std::string, std::string> headers;  ///< By their names in lower case.
  int64_t retry_after_seconds = 0;

  std::string text;         ///< The body, unless it was given a place.
  int64_t placed = 0;       ///< The bytes that arrived in that place.
  bool overflowed = false;  ///< There were more, which were not fetched.

  std::string fault;  ///< Why there is no whole reply.
  bool fault_is_final = false;
  int attempts = 1;

  bool succeeded() const { return fault.empty() && status / 100 == 2; }

  /// One line of the head. A status line starts it anew.
  void take_header(std::string_view line);

  /// Empty if there is none.
  std::string header(const std::string& name) const;
};

struct Request {
  std::string url;
  std::string shortcut;  ///< Where `url` is known to redirect to.
  std::string method = "GET";
  std::string body;
  std::vector<std::string> headers;
  Identity identity;
  std::string ca_file;

  /// For a cloud host's own services, which answer at once or are not there, and never by a proxy.
  bool is_nearby = false;

  /// Given the head of a successful reply, where its body goes. It may throw.
  std::function<std::span<std::byte>(const Reply&)> place_body;
};

/// One attempt, with its redirects, on a kept connection. Any thread may call it. In a task of a
/// WorkerPool, it throws soon after the task is cancelled.
Reply send_once(const Request& request);

/// By this process, heads included.
int64_t bytes_received();

/// A positive number from the environment.
double number_setting(const char* variable, double otherwise);

}  // namespace tpload::http
