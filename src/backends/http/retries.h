#pragma once

#include "backends/http/client.h"

namespace tpload::http {

/// Tries again after a fault that may pass, and after a reply whose cause `mends` removes. Each
/// attempt makes its request afresh, since credentials expire. It gives the first reply that is
/// final or holds a part of a range, or else the last one.
Reply fetch(const std::function<Request()>& make_request,
            const std::function<bool(const Reply&)>& mends = nullptr);

inline Reply fetch(const Request& request) {
  return fetch([&] { return request; });
}

/// Whether the server gave its word, be that a refusal.
bool is_answer(const Reply& reply);

/// "HTTP 403"; for a reply that is no answer, also the remedy.
std::string describe(const Reply& reply);

}  // namespace tpload::http
