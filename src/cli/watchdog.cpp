#include "cli/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <future>
#include <sstream>
#include <thread>

#include "cli/console.h"
#include "core/clock.h"
#include "core/errors.h"
#include "job/launcher.h"
#include "job/watch.h"
#include "store/local/drafts.h"

namespace tpload {
namespace {

constexpr timespec kTick{0, 50'000'000};

// Seconds past the timeout. The job's own account comes first, and whoever speaks ends the job
// before it is the next one's turn.
constexpr double kFirstSpeakersTurn = 0.3;
constexpr double kDeputysTurn = 2.5;
constexpr double kSilentEnd = 3;

/// The drafts may lie on a hung mount.
constexpr std::chrono::seconds kRemovalLimit(2);

/// Those that were ignored from the start, as under nohup, stay so.
sigset_t signals_that_end_us() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP}) {
    struct sigaction action {};
    if (sigaction(number, nullptr, &action) == 0 && action.sa_handler != SIG_IGN)
      sigaddset(&signals, number);
  }
  return signals;
}

void remove_drafts_in_time() {
  std::packaged_task<void()> removal(remove_drafts);
  const std::future<void> removed = removal.get_future();
  std::thread(std::move(removal)).detach();
  removed.wait_for(kRemovalLimit);
}

/// The parent is to see the signal, as if it had never been caught.
[[noreturn]] void die_of(int number) {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  std::signal(number, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  raise(number);
  _exit(128 + number);  // A container's first process is immune to its own signals.
}

bool is_stopped_sibling(const std::filesystem::path& process) {
  std::string line;
  std::getline(std::ifstream(process / "stat"), line);
  // The fields follow the program's name, which stands in brackets and may hold anything.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  char state = 0;
  pid_t parent = 0;
  return fields >> state >> parent && parent == getppid() && (state == 'T' || state == 't');
}

std::optional<int64_t> rank_of(const std::filesystem::path& process) {
  std::ifstream variables(process / "environ");
  for (std::string variable; std::getline(variables, variable, '\0');) {
    if (variable.starts_with("PMIX_RANK=") || variable.starts_with("PMI_RANK="))
      return parse_integer(variable.substr(variable.find('=') + 1));
  }
  return std::nullopt;
}

/// Of the ranks that this process's own parent started, those that a signal or a debugger has
/// stopped, in order. It asks /proc, for when MPI cannot say who is missing.
std::vector<int> find_stopped_ranks(int job_size) {
  std::vector<int> ranks;
  if (job_size == 1) return ranks;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; entry != end;
       entry.increment(error)) {
    const std::filesystem::path& process = entry->path();
    if (!parse_integer(process.filename().string()) || !is_stopped_sibling(process)) continue;
    const int64_t rank = rank_of(process).value_or(-1);
    if (rank >= 0 && rank < job_size) ranks.push_back(static_cast<int>(rank));
  }
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace

Watchdog::Watchdog(double timeout_seconds)
    : timeout_(timeout_seconds), signals_(signals_that_end_us()) {}

Watchdog& Watchdog::start(double timeout_seconds) {
  static auto* const watchdog = new Watchdog(timeout_seconds);
  pthread_sigmask(SIG_BLOCK, &watchdog->signals_, nullptr);
  std::thread(&Watchdog::watch, watchdog).detach();
  return *watchdog;
}

void Watchdog::hear(const std::string& phase) {
  if (phase != phase_ || !awaited_in_.empty()) await_ranks(phase, "");
  heard_.store(true, std::memory_order_relaxed);
}

void Watchdog::await_ranks(const std::string& phase, const std::string& call) {
  const std::lock_guard lock(mutex_);
  phase_ = phase;
  awaited_in_ = call;
  heard_ = true;
  watching_ = true;
}

void Watchdog::end_soon(int exit_status, double seconds) {
  const std::lock_guard lock(mutex_);
  clean_up_seconds_ = seconds;
  exit_status_ = exit_status;
}

void Watchdog::watch() {
  WaitClock clock(kCleanUpSeconds);
  double last_heard = 0;
  double last_well = 0;
  for (;;) {
    if (const int number = sigtimedwait(&signals_, nullptr, &kTick); number > 0) {
      mutex_.lock();
      remove_drafts_in_time();
      die_of(number);
    }
    const double time = clock.look();
    if (heard_.exchange(false) || !watching_) last_heard = time;
    if (exit_status_ == 0) {
      judge_standstill(time - last_heard);
      last_well = time;
    } else if (time - last_well > clean_up_seconds_) {
      remove_drafts_in_time();
      _exit(exit_status_);
    }
  }
}

void Watchdog::judge_standstill(double seconds) {
  const double overdue = seconds - timeout_;
  if (overdue < kFirstSpeakersTurn) return;
  const std::lock_guard lock(mutex_);
  const std::optional<std::string> account = account_of_standstill(overdue);
  if (exit_status_ != 0 || (!account && overdue < kSilentEnd)) return;
  if (account) print_error(no_progress_text(timeout_, phase_) + *account);
  remove_drafts_in_time();
  _exit(static_cast<int>(ErrorKind::failed));
}

/// Empty unless it is this rank's turn to speak. The ranks cannot confer: either they are not
/// connected, or the thread that could is stuck.
std::optional<std::string> Watchdog::account_of_standstill(double overdue) const {
  const Launcher launcher = detect_launcher();
  const bool awaits_ranks = !awaited_in_.empty();
  if (launcher.rank != 0 && !awaits_ranks) return std::nullopt;

  const std::vector<int> stopped = find_stopped_ranks(launcher.size);
  const auto stopped_before = std::ranges::lower_bound(stopped, launcher.rank) - stopped.begin();
  const bool speaks_for_host = !stopped.empty() && launcher.local_rank == stopped_before;
  if (!speaks_for_host && launcher.rank > (overdue < kDeputysTurn ? 0 : 1)) return std::nullopt;

  const std::vector<std::string> hosts(launcher.size, host_name());
  if (!stopped.empty()) return silent_ranks_text(stopped, hosts);
  const std::string self = describe_rank(launcher.rank, hosts);
  if (!awaits_ranks)
    return cat(self, " is stuck in a call; check its storage and device, or raise --timeout");
  return cat(self, " still awaits the other ranks in ", awaited_in_,
             "; check that all were started and can reach each other, or raise --timeout");
}

}  // namespace tpload
