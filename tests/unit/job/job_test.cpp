#include "job/job.h"

#include <gmock/gmock.h>

#include <atomic>
#include <latch>
#include <thread>

#include "../thread_ranks.h"

// The protocol between ranks, with threads as ranks: enough of them to need its tree.

namespace tpload {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

/// A rank that gets no core for half of the timeout counts as silent.
constexpr double kStallSeconds = 4;

class Jobs : public testing::Test {
 protected:
  /// Each rank's error message; empty where it succeeded.
  std::vector<std::string> run(int ranks, double timeout, const std::function<void(Job&)>& work) {
    const auto count_reports = [&](const Error&, bool reporter) { reports += reporter ? 1 : 0; };
    return run_thread_ranks(ranks, timeout, work, {nullptr, count_reports});
  }

  void stand_still_until_reported() const {
    while (reports == 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }

  std::atomic<int> reports = 0;
};

TEST_F(Jobs, EveryRankGetsEveryRanksBytes) {
  const auto errors = run(40, 60, [](Job& job) {
    const std::vector<std::string> all = job.all_gather(cat(job.rank()));
    for (int rank = 0; rank < job.size(); ++rank) EXPECT_EQ(all.at(rank), cat(rank));
  });
  EXPECT_THAT(errors, Each(""));
}

TEST_F(Jobs, OneRanksFailureReachesAllAndIsReportedOnce) {
  const auto errors = run(40, 60, [](Job& job) {
    if (job.rank() == 33) throw failure("disk gone");
  });
  EXPECT_THAT(errors, Each(AllOf(HasSubstr("rank 33 on "), HasSubstr("disk gone"))));
  EXPECT_EQ(reports, 1);
}

TEST_F(Jobs, AStoppedRankIsNamedWithThePhase) {
  const auto errors = run(3, kStallSeconds, [&](Job& job) {
    job.enter("load");
    if (job.rank() == 2) stand_still_until_reported();
  });
  EXPECT_THAT(errors,
              Each(AllOf(HasSubstr("phase 'load'"), HasSubstr("no answer from rank 2 on "))));
  EXPECT_EQ(reports, 1);
}

TEST_F(Jobs, AStoppedRankZeroIsReportedByRankOne) {
  const auto errors = run(2, kStallSeconds, [&](Job& job) {
    if (job.rank() == 0) stand_still_until_reported();
  });
  EXPECT_THAT(errors, Each(HasSubstr("no answer from rank 0 on ")));
  EXPECT_EQ(reports, 1);
}

TEST(LibraryJobs, AFailureIsThrownWhileRankZeroIsStuck) {
  std::latch told(2);
  const auto errors = run_thread_ranks(3, 60, [&](Job& job) {
    if (job.rank() == 0) return told.wait();
    try {
      if (job.rank() == 2) throw failure("disk gone");
      job.barrier();
    } catch (const Error& error) {
      job.fail(error);
      told.count_down();
      throw;
    }
  });
  EXPECT_THAT(errors, Each(testing::MatchesRegex("rank 2 on .*: disk gone")));
}

/// Rank 0 of two, with no memory for the letter that awaits it.
class StarvedPeers final : public Peers {
 public:
  explicit StarvedPeers(std::string& last_posted) : last_posted_(last_posted) {}

  int rank() const override { return 0; }
  int size() const override { return 2; }
  void post(int /*peer*/, std::string bytes) override { last_posted_ = std::move(bytes); }
  std::optional<Letter> poll() override { throw std::bad_alloc(); }
  Transport& transport() override { throw std::bad_alloc(); }
  bool close() noexcept override { return true; }

 private:
  std::string& last_posted_;
};

TEST(LibraryJobs, MemoryThatRunsOutWhileAFailureIsSettledEndsInAnError) {
  std::string told;
  Job job(std::make_unique<StarvedPeers>(told), 60, {});
  const auto names_it = AllOf(HasSubstr("rank 0 on "), HasSubstr("out of host memory"));
  EXPECT_THAT([&] { job.run([] {}); }, testing::ThrowsMessage<Error>(names_it));
  EXPECT_THAT(told, names_it);
}

TEST(Watch, TimeInWhichRankZeroWasStoppedIsNotTheOthersSilence) {
  constexpr double kTimeout = 0.2;
  Watch watch(2, kTimeout);
  const auto find_stall = [&] { return watch.find_stall({"a", "b"}, [](int) { return false; }); };
  std::this_thread::sleep_for(std::chrono::duration<double>(2 * kTimeout));
  EXPECT_EQ(find_stall(), std::nullopt);

  std::optional<std::string> stall;
  while (!(stall = find_stall())) watch.hear(0, {});
  EXPECT_THAT(*stall, HasSubstr("no answer from rank 1 on b"));
}

TEST_F(Jobs, ARankThatIsAliveButStuckIsNamedWithItsWork) {
  const auto errors = run(3, kStallSeconds, [](Job& job) {
    while (job.rank() == 1) {
      job.poll(0, false, "reading");
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  });
  EXPECT_THAT(errors, Each(AllOf(HasSubstr("rank 1 on "), HasSubstr("is still reading"))));
}

}  // namespace
}  // namespace tpload
