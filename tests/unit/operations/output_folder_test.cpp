#include "operations/save/output_folder.h"

#include <gmock/gmock.h>

#include <latch>

#include "../scratch_folder.h"
#include "../thread_ranks.h"
#include "store/local/output_file.h"

namespace tpload {
namespace {

TEST(OutputFolder, AFailingRankDoesNotPullTheDraftFromUnderTheOthers) {
  const ScratchFolder scratch;
  std::latch unwound(1);
  std::latch written(1);
  const auto errors = run_thread_ranks(2, 60, [&](Job& job) {
    try {
      OutputFolder folder(job, scratch.path());
      folder.begin({});
      if (job.rank() == 1) throw failure("File too large");
      unwound.wait();
      EXPECT_NO_THROW(write_synced(folder.add_file("weights"), "of rank 0"));
      written.count_down();
      folder.finish();
    } catch (const Error&) {
      if (job.rank() == 1) unwound.count_down();
      written.wait();
      throw;
    }
  });
  EXPECT_THAT(errors, testing::Each(testing::MatchesRegex("rank 1 on .*: File too large")));
  const Entry left = LocalStorage().look(scratch.path());
  EXPECT_THAT(left.files, testing::ElementsAre("tpload.unfinished"));
  EXPECT_THAT(left.folders, testing::IsEmpty());
}

}  // namespace
}  // namespace tpload
