#include "backends/http/retries.h"

#include <cmath>
#include <random>

#include "core/clock.h"
#include "core/errors.h"
#include "core/worker_pool.h"

namespace tpload::http {
namespace {

bool may_pass(const Reply& reply) {
  constexpr std::array<long, 6> kStatuses{408, 429, 500, 502, 503, 504};
  if (!reply.fault.empty()) return !reply.fault_is_final;
  return std::ranges::count(kStatuses, reply.status) > 0;
}

/// Jitter keeps a job's ranks from coming back all at once.
void back_off(const Reply& reply) {
  constexpr double kFirstSeconds = 0.05;
  constexpr double kLongestSeconds = 8;
  constexpr int64_t kLongestAskedFor = 60;
  std::random_device chance;
  const double seconds = std::min(std::ldexp(kFirstSeconds, reply.attempts - 1), kLongestSeconds) *
                         std::uniform_real_distribution(0.5, 1.0)(chance);
  const double until =
      now() + seconds + static_cast<double>(std::min(reply.retry_after_seconds, kLongestAskedFor));
  while (now() < until) {
    if (WorkerPool::is_task_cancelled()) throw failure("was cancelled");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace

Reply fetch(const std::function<Request()>& make_request,
            const std::function<bool(const Reply&)>& mends) {
  const double most_attempts = number_setting("TPLOAD_HTTP_ATTEMPTS", 10);
  for (int attempt = 1;; ++attempt) {
    const Request request = make_request();
    Reply reply = send_once(request);
    reply.attempts = attempt;
    if (reply.status == 206 && reply.placed > 0) {
      reply.fault.clear();
      return reply;
    }
    if (reply.status == 206 && reply.fault.empty() && !reply.overflowed)
      reply.fault = "the server sent an empty range";
    const bool is_mended = !reply.succeeded() && mends && mends(reply);
    const bool is_absent = request.is_nearby && reply.status == 0;
    if (attempt >= most_attempts || !(is_mended || may_pass(reply)) || is_absent) return reply;
    if (!is_mended) back_off(reply);
  }
}

bool is_answer(const Reply& reply) { return reply.fault.empty() && !may_pass(reply); }

std::string describe(const Reply& reply) {
  std::string cause = reply.fault.empty() ? cat("HTTP ", reply.status) : reply.fault;
  if (!may_pass(reply)) return cause;
  return cat(cause, ", after ", counted(reply.attempts, "attempt"),
             "; check the server and the network, or raise TPLOAD_HTTP_ATTEMPTS");
}

}  // namespace tpload::http
