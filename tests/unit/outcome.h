#pragma once

#include <gtest/gtest.h>
#include <tpload/plan.h>

#include "operations/load/load.h"
#include "thread_ranks.h"

// What the command would print and exit with, without a process.

namespace tpload {

using Words = std::vector<std::string>;

struct Outcome {
  std::vector<Error> errors;

  testing::AssertionResult refused(const Words& words) const {
    return is_one_error(ErrorKind::bad_request, words);
  }
  testing::AssertionResult failed(const Words& words) const {
    return is_one_error(ErrorKind::failed, words);
  }
  std::string message() const { return errors.empty() ? "" : errors.front().what(); }

 private:
  testing::AssertionResult is_one_error(ErrorKind kind, const Words& words) const {
    const auto mismatch = [&](const std::string& how) {
      return testing::AssertionFailure() << cat(how, "; wanted ", join(words), " in: ", message());
    };
    if (errors.size() != 1) return mismatch(cat(errors.size(), " errors"));
    if (errors.front().kind() != kind) return mismatch("the other kind of error");
    for (const std::string& word : words) {
      if (message().find(word) == std::string::npos) return mismatch("no " + word);
    }
    return testing::AssertionSuccess();
  }
};

inline Outcome outcome_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return {{error}};
  }
  return {};
}

/// Holds what the ranks are asked to report, which should be one error for all of them.
inline Outcome outcome_of_job(int ranks, const std::function<void(Job&)>& work) {
  Outcome outcome;
  std::mutex mutex;
  const auto report = [&](const Error& error, bool reporter) {
    const std::lock_guard lock(mutex);
    if (reporter) outcome.errors.push_back(error);
  };
  for (const std::string& thrown : run_thread_ranks(ranks, 120, work, {.on_failure = report}))
    EXPECT_EQ(thrown, outcome.message());
  return outcome;
}

inline Outcome try_plan(const std::string& path, const Options& options = {}) {
  return outcome_of([&] { plan(path, options); });
}

inline Outcome try_load(const std::string& path, Options options = {}, int ranks = 1) {
  options.device = DeviceKind::cpu;
  return outcome_of_job(ranks, [&](Job& job) { load_and_save(job, path, options, "", false); });
}

}  // namespace tpload
