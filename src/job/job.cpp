#include "job/job.h"

#include <cmath>
#include <thread>

#include "core/errors.h"
#include "core/wire.h"
#include "job/launcher.h"
#include "store/local/drafts.h"

namespace tpload {
namespace {

/// Results travel down a tree, since one may be a large model's whole catalog.
constexpr int kFanOut = 16;

/// How long rank 0 waits to learn whether a failure is everyone's.
constexpr double kFailureGrace = 0.3;

/// The others outwait rank 0, whose account of a timeout is the better one.
constexpr double kCoordinatorsLead = 1.5;

/// How long a failed rank waits for the verdict of a rank 0 that may be stuck in a read.
constexpr double kVerdictPatience = 1;

/// Failed ranks offer to take over in turn, so that in a large job the first stops the rest.
constexpr double kTakeoverSpread = 0.1;

/// How long an offer stands before it counts: a lower rank's, or a verdict, may be on its way.
constexpr double kTakeoverGrace = 0.3;

std::string error_to_wire(const Error& error) {
  return to_wire(error.kind(), std::string(error.what()));
}

Error error_from_wire(std::string_view bytes) {
  ErrorKind kind{};
  std::string message;
  WireReader{bytes}(kind, message);
  return {kind, message};
}

}  // namespace

Job::Job(std::unique_ptr<Peers> peers, double timeout_seconds, Hooks hooks)
    : peers_(std::move(peers)),
      rank_(peers_ ? peers_->rank() : 0),
      size_(peers_ ? peers_->size() : 1),
      timeout_(usable_timeout(timeout_seconds)),
      beat_seconds_(std::min(size_ > 64 ? 0.5 : 0.1, timeout_ / 8)),
      hooks_(std::move(hooks)),
      hosts_(size_),
      watch_(rank_ == 0 ? size_ : 0, timeout_),
      arrivals_(rank_ == 0 ? size_ : 0) {
  hosts_[rank_] = host_name();
}

void Job::run(const std::function<void()>& work) {
  try {
    enter("start");
    hosts_ = all_gather(hosts_[rank_]);
    if (peers_) peers_->require_no_overlap();
    work();
    if (peers_) peers_->require_no_overlap();
    barrier();
    // After the last barrier nobody would hear of a failure, so nothing in it may fail.
    hooks_.on_progress = nullptr;
    barrier();
  } catch (...) {
    const Error verdict = fail(current_error());
    for (const auto& undo : std::exchange(undos_, {})) undo();
    if (peers_) peers_->close();
    if (hooks_.aftermath.empty()) throw Error(verdict);
    throw Error(verdict.kind(), cat(verdict.what(), '\n', hooks_.aftermath));
  }
  if (peers_) peers_->close();
}

void Job::enter(std::string phase, int64_t bytes_total) {
  phase_began_ = own_.phase.empty() ? now() : phases_.add(own_.phase, phase_began_);
  own_ = {std::move(phase), "", 0, own_.steps + 1};
  progress_ = {own_.phase, 0, bytes_total};
  next_progress_ = 0;
  step();
}

void Job::poll(int64_t bytes_done, bool advanced, std::string_view own_work) {
  own_.steps += advanced || bytes_done != own_.bytes_done ? 1 : 0;
  own_.bytes_done = bytes_done;
  own_.own_work = own_work;
  step();
}

void Job::uninterrupted(const std::function<void()>& work) {
  const auto delay = delay_removal_of_drafts();
  // If `work` throws, the job is over and has no more use for the hook.
  auto on_progress = std::exchange(hooks_.on_progress, nullptr);
  work();
  hooks_.on_progress = std::move(on_progress);
}

std::string Job::reduce(std::string mine, const Combine& combine) {
  own_.own_work.clear();
  ++own_.steps;
  const double began_at = now();
  if (rank_ != 0) {
    post(0, Kind::arrive, std::move(mine));
    wait_until([&] { return result_.has_value(); }, &Job::step);
    waits_.add("wait", began_at);
    return std::exchange(result_, std::nullopt).value();
  }
  hear_arrival(0, std::move(mine));
  wait_until([&] { return arrived_ == size_; }, &Job::step);
  if (size_ > 1) waits_.add("wait", began_at);
  std::vector<std::string> by_rank;
  by_rank.reserve(size_);
  for (auto& bytes : arrivals_) by_rank.push_back(std::exchange(bytes, std::nullopt).value());
  arrived_ = 0;
  std::string result = combine(std::move(by_rank));
  pass_on_result(result);
  return result;
}

std::vector<std::string> Job::all_gather(std::string mine) {
  return from_wire<std::vector<std::string>>(
      reduce(std::move(mine), [](const std::vector<std::string>& all) { return to_wire(all); }));
}

std::string Job::broadcast(std::string from_rank_zero) {
  return reduce(rank_ == 0 ? std::move(from_rank_zero) : "",
                [](std::vector<std::string> all) { return std::move(all.front()); });
}

double Job::clock_offset() {
  constexpr int kSamples = 8;
  barrier();
  double quickest = timeout_;
  double offset = 0;
  for (int sample = 0; rank_ != 0 && sample < kSamples; ++sample) {
    next_beat_ = 0;
    wait_until([&] { return !unanswered_; }, &Job::step);
    if (round_trip_ >= quickest) continue;
    quickest = round_trip_;
    offset = clock_offset_;
  }
  barrier();
  // Within the error of the measurement, it is most likely the very same clock.
  return std::abs(offset) <= quickest / 2 ? 0 : offset;
}

Timeline Job::phases() const {
  Timeline phases = phases_;
  phases.add(own_.phase, phase_began_);
  return phases;
}

void Job::post(int peer, Kind kind, std::string bytes) {
  bytes.push_back(static_cast<char>(kind));
  peers_->post(peer, std::move(bytes));
}

void Job::pass_on_result(const std::string& result) {
  for (int child = rank_ * kFanOut + 1; child <= (rank_ + 1) * kFanOut && child < size_; ++child) {
    post(child, Kind::result, result);
  }
}

void Job::read_letters() {
  while (auto letter = peers_ ? peers_->poll() : std::nullopt) {
    const auto kind = static_cast<Kind>(letter->bytes.back());
    letter->bytes.pop_back();
    handle(letter->from, kind, std::move(letter->bytes));
  }
}

void Job::handle(int from, Kind kind, std::string bytes) {
  switch (kind) {
    case Kind::beat:
      watch_.hear(from, from_wire<Beat>(bytes));
      post(from, Kind::answer, to_wire(watch_.bytes_done(own_.phase), now()));
      break;
    case Kind::answer:
      hear_answer(bytes);
      break;
    case Kind::arrive:
      watch_.hear_arrival(from);
      hear_arrival(from, std::move(bytes));
      break;
    case Kind::result:
      pass_on_result(bytes);
      result_ = std::move(bytes);
      break;
    case Kind::failed:
      failures_.emplace_back(from, error_from_wire(bytes));
      break;
    case Kind::verdict:
      conclude(error_from_wire(bytes), false);
      break;
    case Kind::takeover:
      hear_takeover(from, error_from_wire(bytes));
      break;
  }
}

void Job::hear_arrival(int from, std::string bytes) {
  arrived_ += arrivals_[from] ? 0 : 1;
  arrivals_[from] = std::move(bytes);
}

void Job::hear_answer(std::string_view bytes) {
  double answered_at = 0;
  WireReader{bytes}(progress_.bytes_done, answered_at);
  const double asked_at = std::exchange(unanswered_, std::nullopt).value().sent_at;
  round_trip_ = now() - asked_at;
  clock_offset_ = answered_at - (asked_at + round_trip_ / 2);
}

void Job::keep_in_touch() {
  if (hooks_.on_step) hooks_.on_step(own_.phase);
  read_letters();
  if (takeover_ && takeover_->due.has_passed())
    conclude(takeover_->verdict, takeover_->rank == rank_);
  if (rank_ == 0 || verdict_) return;
  if (unanswered_) {
    if (unanswered_->due.has_passed())
      take_over(failure(no_progress_text(timeout_, own_.phase), silent_ranks_text({0}, hosts_)));
  } else if (now() >= next_beat_) {
    post(0, Kind::beat, to_wire(own_));
    unanswered_ = {now(), Deadline(timeout_ + kCoordinatorsLead)};
    next_beat_ = now() + beat_seconds_;
  }
}

void Job::step() {
  keep_in_touch();
  if (takeover_) wait_until([&] { return verdict_.has_value(); }, &Job::keep_in_touch);
  if (rank_ == 0 && !verdict_) {
    watch_.hear(0, own_);
    if (!failures_.empty()) settle_failures();
    const auto has_arrived = [&](int rank) { return arrivals_[rank].has_value(); };
    if (const auto stall = watch_.find_stall(hosts_, has_arrived)) conclude(failure(*stall), true);
  }
  if (verdict_) throw Error(*verdict_);
  if (hooks_.on_progress && now() >= next_progress_) {
    next_progress_ = now() + beat_seconds_;
    if (rank_ == 0) progress_.bytes_done = watch_.bytes_done(own_.phase);
    progress_.bytes_done = std::min(progress_.bytes_done, progress_.bytes_total);
    hooks_.on_progress(progress_);
  }
}

/// Sleeps rather than spins, since the reader threads need the core; the longer, the deeper.
void Job::wait_until(const std::function<bool()>& done, void (Job::*each_time)()) {
  const double start = now();
  for ((this->*each_time)(); !done(); (this->*each_time)()) {
    std::this_thread::sleep_for(
        std::chrono::duration<double>(std::min((now() - start) / 32 + 1e-6, 2e-3)));
  }
}

Error Job::fail(const Error& error) {
  try {
    if (!verdict_ && rank_ != 0) {
      post(0, Kind::failed, error_to_wire(error));
      // A library's rank 0 may make its call much later, and must then still find the others.
      const bool rank_zero_has_joined = !hosts_.front().empty();
      const bool may_leave = rank_zero_has_joined || hooks_.on_failure;
      Deadline deadline(kVerdictPatience + kTakeoverSpread * rank_ / size_);
      wait_until([&] { return verdict_ || (may_leave && deadline.has_passed()); },
                 &Job::keep_in_touch);
      take_over(own_failure(error));
      wait_until([&] { return verdict_.has_value(); }, &Job::keep_in_touch);
    } else if (!verdict_) {
      failures_.emplace_back(0, error);
      settle_failures();
    }
  } catch (const std::exception&) {
    // The network has failed too, or there is no memory for a letter: each rank speaks for itself.
    conclude(own_failure(error), true);
  }
  return verdict_.value();
}

void Job::settle_failures() {
  Deadline deadline(kFailureGrace);
  const auto all_heard = [&] { return std::ssize(failures_) + arrived_ >= size_; };
  wait_until([&] { return all_heard() || deadline.has_passed(); }, &Job::read_letters);
  if (!takeover_) conclude(agreed_failure(), true);
  wait_until([&] { return verdict_.has_value(); }, &Job::keep_in_touch);
}

void Job::take_over(const Error& verdict) {
  if (takeover_ || verdict_) return;
  hear_takeover(rank_, verdict);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_) post(peer, Kind::takeover, error_to_wire(verdict));
  }
}

void Job::hear_takeover(int from, const Error& verdict) {
  if (!takeover_ || from < takeover_->rank) takeover_ = {from, verdict, Deadline(kTakeoverGrace)};
}

void Job::conclude(const Error& verdict, bool reporter) {
  if (verdict_) return;
  verdict_ = verdict;
  if (hooks_.on_failure) hooks_.on_failure(verdict, reporter);
  for (int peer = 1; rank_ == 0 && !takeover_ && peer < size_; ++peer)
    post(peer, Kind::verdict, error_to_wire(verdict));
}

/// The first failure is the cause, and later ones may be its echoes.
Error Job::agreed_failure() const {
  const Error& first = failures_.front().second;
  std::vector<int> alike;
  for (const auto& [rank, error] : failures_) {
    if (std::string_view(error.what()) == first.what()) alike.push_back(rank);
  }
  if (std::ssize(alike) == size_) return first;
  return {first.kind(), cat(describe(alike), ": ", first.what())};
}

std::string Job::describe(const std::vector<int>& ranks) const {
  return describe(std::ranges::min(ranks)) +
         (ranks.size() > 1 ? cat(" and ", ranks.size() - 1, " more") : "");
}

Error Job::own_failure(const Error& error) const {
  return {error.kind(), cat(describe(rank_), ": ", error.what())};
}

}  // namespace tpload
