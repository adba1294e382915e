#include "operations/save/reshard.h"

#include "../blank_models.h"
#include "../outcome.h"

namespace tpload {
namespace {

Outcome try_reshard(const BlankModel& model, ReshardTarget::Format format, const Options& options) {
  const BlankCheckpoint source(model);
  const ScratchFolder scratch;
  const ReshardTarget target{scratch.path() + "/out", format};
  Outcome outcome =
      outcome_of_job(1, [&](Job& job) { reshard(job, source.path(), options, target); });
  EXPECT_FALSE(std::filesystem::exists(target.folder)) << outcome.message();
  return outcome;
}

TEST(Reshard, AnImpossibleRequestWritesNothing) {
  using enum ReshardTarget::Format;
  const BlankModel llama = blank_llama();
  EXPECT_TRUE(try_reshard(llama, hf, {.tp = 2}).refused({"--tp"}));
  EXPECT_TRUE(try_reshard(llama, meta, {.pp = 2}).refused({"--pp"}));
  EXPECT_TRUE(try_reshard(llama, hf, {.layout = "vllm"}).refused({"--layout vllm"}));
  EXPECT_TRUE(try_reshard(llama, meta, {.model = "none"}).refused({"--model"}));
  EXPECT_TRUE(try_reshard(llama, ranks, {.tp = 5}).refused({"5"}));
  EXPECT_TRUE(try_reshard(blank_gpt2(), meta, {}).refused({"meta"}));
}

}  // namespace
}  // namespace tpload
