// Calls from several threads of a rank, under MPI_THREAD_MULTIPLE.

#include <gmock/gmock.h>

#include <future>

#include "backends/mpi/mpi_peers.h"
#include "core/poll_until.h"
#include "job/job.h"

namespace tpload {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr double kTurnPatience = 30;

/// Empty if the call succeeds.
std::string error_of_call(MPI_Comm comm, const std::function<void(const Peers&)>& work = {}) {
  try {
    std::unique_ptr<Peers> owned = connect_mpi(comm, kTurnPatience);
    const Peers& peers = *owned;
    Job(std::move(owned), kTurnPatience, {}).run([&] {
      if (work) work(peers);
    });
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

bool overlaps(const Peers& peers) {
  try {
    peers.require_no_overlap();
  } catch (const Error&) {
    return true;
  }
  return false;
}

TEST(Turns, CallsThatOverlapOnOneRankBothFailOnAll) {
  std::future<std::string> second;
  const std::string first = error_of_call(MPI_COMM_WORLD, [&](const Peers& peers) {
    if (peers.rank() != 1) return;
    second = std::async(std::launch::async, [] { return error_of_call(MPI_COMM_WORLD); });
    poll_until(kTurnPatience, [&] { return overlaps(peers); });
  });
  const auto is_refused = AllOf(HasSubstr("rank 1"), HasSubstr("two calls overlap"));
  EXPECT_THAT(first, is_refused);
  EXPECT_THAT(second.valid() ? second.get() : error_of_call(MPI_COMM_WORLD), is_refused);
  EXPECT_EQ(error_of_call(MPI_COMM_WORLD), "");
}

TEST(Turns, ThreadsWithCommunicatorsOfTheirOwnRunAtOnce) {
  MPI_Comm other = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &other);
  const auto call_meanwhile = [&](const Peers&) {
    EXPECT_EQ(std::async(std::launch::async, [&] { return error_of_call(other); }).get(), "");
  };
  EXPECT_EQ(error_of_call(MPI_COMM_WORLD, call_meanwhile), "");
  MPI_Comm_free(&other);
}

}  // namespace
}  // namespace tpload
