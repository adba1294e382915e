#include <gmock/gmock.h>

#include <atomic>

#include "../scratch_folder.h"
#include "../store/memory_store.h"
#include "../thread_ranks.h"
#include "operations/load/load.h"
#include "operations/save/reshard.h"
#include "pipeline/pipeline.h"

// Whole loads and saves in one process, for the sanitizers to watch: readers, casts, the exchange
// and writers, through so little staging that every buffer is refilled many times.

namespace tpload {
namespace {

using testing::Each;
using testing::HasSubstr;

struct StoredWeight {
  std::string name;
  Dims shape;
  int split_axis = -1;
};

std::vector<StoredWeight> llama_weights() {
  constexpr int64_t kHidden = 256;
  constexpr int64_t kWide = 1024;
  std::vector<StoredWeight> weights{{"model.embed_tokens.weight", {kWide, kHidden}, 0},
                                    {"lm_head.weight", {kWide, kHidden}, 0},
                                    {"model.norm.weight", {kHidden}}};
  for (const int layer : {0, 1}) {
    const auto add = [&](const std::string& module, const Dims& shape, int axis) {
      weights.push_back({cat("model.layers.", layer, '.', module, ".weight"), shape, axis});
    };
    for (const char kind : {'q', 'k', 'v', 'o'}) {
      add(cat("self_attn.", kind, "_proj"), {kHidden, kHidden}, kind == 'o' ? 1 : 0);
    }
    add("mlp.gate_proj", {kWide, kHidden}, 0);
    add("mlp.up_proj", {kWide, kHidden}, 0);
    add("mlp.down_proj", {kHidden, kWide}, 1);
    add("input_layernorm", {kHidden}, -1);
    add("post_attention_layernorm", {kHidden}, -1);
  }
  return weights;
}

/// A finite bf16 that tells positions apart; most are too large for fp16.
std::uint16_t bits_at(std::size_t weight, int64_t position) {
  return static_cast<std::uint16_t>((weight * 1009 + position) % 32003);
}

class ThreadedLoad : public testing::Test {
 protected:
  ThreadedLoad() {
    std::vector<std::string> entries;
    entries.reserve(weights.size());
    std::string data;
    for (std::size_t weight = 0; weight < weights.size(); ++weight) {
      std::vector<std::uint16_t> bits(weights[weight].shape.product());
      std::ranges::generate(bits, [&, at = 0]() mutable { return bits_at(weight, at++); });
      const std::size_t begin = data.size();
      data.append(reinterpret_cast<const char*>(bits.data()), 2 * bits.size());
      entries.push_back(cat('"', weights[weight].name, R"(": {"dtype": "BF16", "shape": )",
                            weights[weight].shape, R"(, "data_offsets": [)", begin, ", ",
                            data.size(), "]}"));
    }
    file = folder.write("model.safetensors", safetensors_of(cat('{', join(entries), '}'), data));
    folder.write("config.json", R"({"model_type": "llama", "hidden_size": 256, "vocab_size": 1024,
        "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 2})");
    options.device = DeviceKind::cpu;
    options.staging = kMiB;
    options.threads = 3;
    options.exchange = Exchange::always;
  }

  /// Widening a bf16 to fp32 only appends zeros to its bits.
  void expect_slice(const std::string& name, const HeldTensor& held, int tp, int tp_index) const {
    const auto stored = std::ranges::find(weights, name, &StoredWeight::name);
    const int axis = stored->split_axis;
    Box part = Box::whole(stored->shape);
    if (axis >= 0) part = part.with(axis, dealt(stored->shape[axis], tp, tp_index));
    ASSERT_EQ(held.memory.view.box.shape, part.shape) << name;
    const bool wide = held.memory.view.dtype == DType::float32;
    const auto* halves = reinterpret_cast<const std::uint16_t*>(held.memory.data());
    const int last = part.ndim() - 1;
    const int64_t columns = part.shape[last];
    const auto weight = static_cast<std::size_t>(stored - weights.begin());
    int64_t wrong = 0;
    for (int64_t row = 0; row < part.elements() / columns; ++row) {
      const int64_t first = (part.origin[0] + row) * stored->shape[last] + part.origin[last];
      for (int64_t column = 0; column < columns; ++column) {
        if (wide) wrong += *halves++ != 0 ? 1 : 0;
        wrong += *halves++ != bits_at(weight, first + column) ? 1 : 0;
      }
    }
    EXPECT_EQ(wrong, 0) << name;
  }

  /// Returns the bytes that the ranks sent each other.
  int64_t expect_exact_load(int ranks) {
    std::atomic<int64_t> sent = 0;
    std::atomic<std::size_t> checked = 0;
    const auto errors = run_thread_ranks(ranks, 300, [&](Job& job) {
      Pipeline pipeline(job, checkpoint, options);
      pipeline.run();
      sent += pipeline.report().ranks[job.rank()].bytes_sent;
      for (const HeldTensor& held : pipeline.held()) {
        EXPECT_EQ(held.memory.view.dtype, dtype_from_name(options.dtype));
        expect_slice(pipeline.checkpoint().tensors[held.index].name, held, *options.tp,
                     job.rank() % *options.tp);
      }
      checked += pipeline.held().size();
    });
    EXPECT_THAT(errors, Each(""));
    EXPECT_EQ(checked, weights.size() * ranks / options.pp.value_or(1));
    return sent;
  }

  const std::vector<StoredWeight> weights = llama_weights();
  ScratchFolder folder;
  std::string checkpoint = folder.path();
  std::string file;
  Options options;
};

TEST_F(ThreadedLoad, RanksCastAndExchangeColumns) {
  options.tp = 4;
  options.dtype = "fp32";
  EXPECT_GT(expect_exact_load(4), 0);
}

TEST_F(ThreadedLoad, ReplicasShareDirectReads) {
  options.tp = 2;
  options.dp = 2;
  options.dtype = "bf16";
  options.io = Io::direct;
  EXPECT_GT(expect_exact_load(4), 0);
}

TEST_F(ThreadedLoad, ManyReplicasRelayWhatTheyHaveCast) {
  options.tp = 2;
  options.dp = 5;
  options.dtype = "fp32";
  options.verify = true;
  EXPECT_GT(expect_exact_load(10), 0);
}

TEST_F(ThreadedLoad, StagesOfManyReplicasRelayLargePartsFromTensorToTensor) {
  options.tp = 1;
  options.pp = 2;
  options.dp = 5;
  options.dtype = "bf16";
  options.staging = 16 * kMiB;
  EXPECT_GT(expect_exact_load(10), 0);
}

TEST_F(ThreadedLoad, StagesReadTheirOwnParts) {
  options.tp = 2;
  options.pp = 2;
  options.dtype = "fp32";
  options.exchange = Exchange::never;
  options.io = Io::buffered;
  EXPECT_EQ(expect_exact_load(4), 0);
}

TEST_F(ThreadedLoad, AStoreWithoutFilesServesEveryWayOfReading) {
  std::map<std::string, std::string> stored;
  for (const char* name : {"config.json", "model.safetensors"})
    stored[name] = LocalStorage().read_text(path_join(folder.path(), name));
  checkpoint = "memory:llama";
  mount_store("memory:", std::make_shared<MemoryStore>(checkpoint, std::move(stored)));
  options.tp = 2;
  options.dtype = "bf16";
  for (const Io io : {Io::automatic, Io::cached, Io::direct}) {
    options.io = io;
    EXPECT_GT(expect_exact_load(2), 0);
  }
}

TEST_F(ThreadedLoad, ACastThatOverflowsEndsEveryRank) {
  options.dtype = "fp16";
  const auto load = [&](Job& job) { Pipeline(job, folder.path(), options).run(); };
  EXPECT_THAT(run_thread_ranks(4, 300, load), Each(HasSubstr("float16")));
}

TEST_F(ThreadedLoad, AFileThatChangesBetweenTwoParsesIsRefused) {
  LocalStorage local;
  const auto errors = run_thread_ranks(1, 300, [&](Job& job) {
    JobStorage shared(job, folder.path());
    for (Storage* storage : std::initializer_list<Storage*>{&local, &shared}) {
      const auto parse = [&] { storage->parse(file, [](const File&) { return ""; }); };
      parse();
      std::ofstream(file, std::ios::app) << ' ';
      parse();
      SourceFiles files({{storage->locate(file), Access::cached}});
      EXPECT_THAT([&] { files.open(0); }, testing::ThrowsMessage<Error>(HasSubstr("changed")));
    }
  });
  EXPECT_THAT(errors, Each(""));
}

TEST_F(ThreadedLoad, AFileCutShortEndsEveryRank) {
  const auto errors = run_thread_ranks(2, 300, [&](Job& job) {
    Pipeline pipeline(job, folder.path(), options);
    if (job.rank() == 0) std::filesystem::resize_file(file, 2 * kMiB);
    job.barrier();
    pipeline.run();
  });
  EXPECT_THAT(errors, Each(HasSubstr("model.safetensors")));
}

class ThreadedSave : public ThreadedLoad {
 protected:
  ThreadedSave() { options.dtype = "bf16"; }

  /// What is written becomes the checkpoint of later loads.
  void write_on(int ranks, std::optional<ReshardTarget::Format> format = {}) {
    const auto work = [&](Job& job) {
      if (format) {
        reshard(job, folder.path(), options, {output.path(), *format, kMiB});
      } else {
        load_and_save(job, folder.path(), options, output.path(), false);
      }
    };
    EXPECT_THAT(run_thread_ranks(ranks, 300, work), Each(""));
    checkpoint = output.path();
  }

  bool wrote(const std::string& name) const {
    return std::filesystem::exists(output.path() + '/' + name);
  }

  ScratchFolder output;
};

TEST_F(ThreadedSave, WhatTwoStagesSavedLoadsOnAnotherMesh) {
  options.tp = 2;
  options.pp = 2;
  options.verify = true;
  write_on(4);
  EXPECT_TRUE(wrote("model-rank-3-part-0.safetensors"));
  options.tp = 4;
  options.pp = 1;
  expect_exact_load(4);
}

TEST_F(ThreadedSave, RanksShareTheWritingOfHuggingFaceFiles) {
  write_on(3, ReshardTarget::Format::hf);
  EXPECT_TRUE(wrote("model.safetensors.index.json"));
  options.tp = 2;
  expect_exact_load(2);
}

TEST_F(ThreadedSave, MetaShardsLoadUnderTheOriginalNames) {
  options.tp = 4;
  write_on(3, ReshardTarget::Format::meta);
  EXPECT_TRUE(wrote("consolidated.03.pth"));
  options.tp = 2;
  options.layout = "hf";
  expect_exact_load(2);
}

}  // namespace
}  // namespace tpload
