// The public C++ API on three ranks, against torch's own slicing.

#include <ATen/Context.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>
#include <torch/nn/module.h>
#include <tpload/tpload.h>

#include <bit>

#include "device/cast.h"
#include "tiny_llama.h"

namespace tpload {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Api : public TinyLlamaTest {
 protected:
  Api() {
    options.device = DeviceKind::cpu;
    options.exchange = Exchange::always;
    options.timeout = 30;
  }

  static at::Tensor slice(const std::string& name, int tp, int index, int version = 0) {
    const auto& [shape, axis] = all_weights().at(name);
    at::Tensor whole = at::tensor(values(name, version)).view(shape);
    if (axis < 0) return whole;
    const int64_t padding = name == kEmbedding ? (tp - shape[0] % tp) % tp : 0;
    return at::constant_pad_nd(whole, {0, 0, 0, padding}).chunk(tp, axis)[index];
  }

  /// Tensors of the slices' shapes, full of -1.
  static TensorMap blanks(int tp) {
    TensorMap tensors;
    for (const auto& [name, weight] : all_weights())
      tensors[name] = slice(name, tp, 0).contiguous().clone().fill_(-1);
    return tensors;
  }

  static void expect_slices(const TensorMap& tensors, int tp, int index, int version = 0) {
    for (const auto& [name, weight] : all_weights()) {
      const at::Tensor held = tensors.at(name).cpu();
      EXPECT_TRUE(held.equal(slice(name, tp, index, version).to(held.scalar_type()))) << name;
    }
  }

  Options options;
};

TEST_F(Api, RoundsFp64AsItsLibTorchDoes) {
  const std::filesystem::path file = scratch / (std::to_string(rank) + ".safetensors");
  const std::string header = R"({"tie": {"dtype": "F64", "shape": [1], "data_offsets": [0, 8]}})";
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
  const auto tie = std::bit_cast<std::array<char, 8>>(kFp64RoundingProbe);
  std::ofstream(file, std::ios::binary)
      << std::string_view(length.data(), 8) << header << std::string_view(tie.data(), 8);
  const at::Tensor expected = at::tensor(kFp64RoundingProbe, at::kDouble).to(at::kHalf);
  for (const bool before : {false, true}) {
    set_fp64_rounds_once(before);
    const TensorMap tensors{{"tie", expected.clone().zero_()}};
    load_into(tensors, file, options);
    EXPECT_TRUE(tensors.at("tie").equal(expected));
  }
}

TEST_F(Api, LoadGivesEachRankItsSlicesAndKeepsTies) {
  options.dtype = "bf16";
  const Weights weights = load(checkpoint, options, MPI_COMM_WORLD);
  expect_slices(weights.tensors, ranks, rank);
  EXPECT_EQ(weights.at(kNorm).scalar_type(), at::kBFloat16);
  EXPECT_TRUE(weights.at("lm_head.weight").is_same(weights.at(kEmbedding)));
  EXPECT_EQ(weights.report.transport, "mpi");
  EXPECT_THAT([&] { weights.at("model.nrom.weight"); }, ThrowsMessage<Error>(HasSubstr(kNorm)));
}

TEST_F(Api, TensorsOnAGpuAreTorchsOwn) {
  if (at::getNumGPUs() == 0) GTEST_SKIP() << "no GPU on this machine";
  if (std::cmp_less(at::getNumGPUs(), ranks)) {
    // NCCL refuses two ranks on one card unless it takes them for different hosts.
    setenv("NCCL_HOSTID", ("tpload-test-" + std::to_string(rank)).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
  }
  options.device = DeviceKind::cuda;
  options.dtype = "bf16";
  const Weights weights = load(checkpoint, options, MPI_COMM_WORLD);
  EXPECT_EQ(weights.report.transport, "nccl");
  const at::Device gpu = weights.at(kNorm).device();
  EXPECT_TRUE(gpu.is_cuda());
  EXPECT_TRUE(weights.at(kNorm).storage().resizable());
  expect_slices(weights.tensors, ranks, rank);

  TensorMap tensors = blanks(ranks);
  for (auto& [name, tensor] : tensors) tensor = tensor.to(gpu);
  tensors[kDown] = tensors[kDown].t().contiguous().t();
  options.dtype = Options().dtype;
  options.verify = true;
  load_into(tensors, write_version(1), options, MPI_COMM_WORLD);
  expect_slices(tensors, ranks, rank, 1);
}

TEST_F(Api, PlanForetellsTheLoad) {
  options.tp = ranks;
  const Report report = load(checkpoint, options, MPI_COMM_WORLD).report;
  EXPECT_EQ(plan(checkpoint, options).ranks.at(rank).bytes_placed,
            report.ranks.at(rank).bytes_placed);
}

TEST_F(Api, SubCommunicatorsLoadApart) {
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank == 0 ? 0 : 1, -rank, &part);
  const int tp = rank == 0 ? 1 : ranks - 1;
  const int index = rank == 0 ? 0 : ranks - 1 - rank;
  expect_slices(load(checkpoint, options, part).tensors, tp, index);
  const TensorMap tensors = blanks(tp);
  load_into(tensors, checkpoint, options, part);
  expect_slices(tensors, tp, index);
  MPI_Comm_free(&part);
}

TEST_F(Api, LoadIntoKeepsDtypesStridesAndAddresses) {
  TensorMap tensors = blanks(ranks);
  tensors[kEmbedding] = tensors[kEmbedding].to(at::kHalf);
  tensors["lm_head.weight"] = tensors[kEmbedding];
  tensors[kNorm] = tensors[kNorm].to(at::kDouble);
  tensors[kDown] = tensors[kDown].t().contiguous().t();
  const void* const address = tensors[kDown].data_ptr();
  for (const int version : {0, 1}) {
    load_into(tensors, write_version(version), options, MPI_COMM_WORLD);
    expect_slices(tensors, ranks, rank, version);
  }
  EXPECT_EQ(tensors[kDown].data_ptr(), address);
  EXPECT_FALSE(tensors[kDown].is_contiguous());
}

TEST_F(Api, WholeTensorsAreReadOnceForAllRanks) {
  const TensorMap tensors = blanks(1);
  const Report report = load_into(tensors, checkpoint, options, MPI_COMM_WORLD);
  expect_slices(tensors, 1, 0);
  EXPECT_EQ(report.bytes_read, report.ranks.at(rank).bytes_placed);
}

TEST_F(Api, RanksMayWantBoxesThatOverlap) {
  const int tp = rank == 0 ? 1 : ranks;
  const TensorMap tensors = blanks(tp);
  load_into(tensors, checkpoint, options, MPI_COMM_WORLD);
  expect_slices(tensors, tp, rank);
}

TEST_F(Api, StagesTakeTheTensorsThatTheyName) {
  options.pp = ranks;
  TensorMap stage;
  int number = 0;
  for (const auto& [name, tensor] : blanks(1)) {
    if (number++ % ranks == rank) stage[name] = tensor;
  }
  load_into(stage, checkpoint, options, MPI_COMM_WORLD);
  for (const auto& [name, tensor] : stage) EXPECT_TRUE(tensor.equal(slice(name, 1, 0))) << name;
}

TEST_F(Api, LoadIntoFillsAModule) {
  using torch::nn::Module;
  Module model;
  const auto child = [&](const char* name) {
    return model.register_module(name, std::make_shared<Module>());
  };
  const TensorMap tensors = blanks(ranks);
  const at::Tensor table =
      child("embed_tokens")->register_parameter("weight", tensors.at(kEmbedding));
  const at::Tensor norm = child("norm")->register_buffer("weight", tensors.at(kNorm));
  const int64_t version = table._version();

  const Report report = load_into(model, checkpoint, options, MPI_COMM_WORLD, Match::partial);
  EXPECT_TRUE(table.equal(slice(kEmbedding, ranks, rank)));
  EXPECT_TRUE(norm.equal(slice(kNorm, ranks, rank)));
  EXPECT_GT(table._version(), version);
  EXPECT_THAT(report.warnings, Contains(HasSubstr(kDown)));
  EXPECT_THAT([&] { load_into(model, checkpoint); }, ThrowsMessage<Error>(HasSubstr("unexpected")));
}

TEST_F(Api, AllThatDoesNotFitIsListedBeforeAnythingIsWritten) {
  TensorMap tensors = blanks(ranks);
  if (rank == 1) tensors["model.extra.weight"] = tensors[kNorm].clone();
  if (rank == 2) tensors[kDown] = tensors[kDown].slice(0, 1);
  if (rank == 0) tensors[kEmbedding] = tensors[kEmbedding].to(at::kInt);
  tensors.erase(kNorm);
  EXPECT_THAT([&] { load_into(tensors, checkpoint, options, MPI_COMM_WORLD); },
              ThrowsMessage<Error>(AllOf(HasSubstr("missing from the checkpoint: model.extra"),
                                         HasSubstr("unexpected in the checkpoint: model.norm"),
                                         HasSubstr("down_proj.weight' is [11, 6] here"),
                                         HasSubstr("embed_tokens.weight' is int32 here"))));
  for (const auto& [name, tensor] : tensors) EXPECT_TRUE(tensor.eq(-1).all().item<bool>()) << name;
}

TEST_F(Api, OneRanksBadTensorFailsAll) {
  TensorMap tensors = blanks(ranks);
  if (rank == 2) tensors[kNorm] = at::Tensor();
  EXPECT_THAT([&] { load_into(tensors, checkpoint, options, MPI_COMM_WORLD); },
              ThrowsMessage<Error>(AllOf(HasSubstr("rank 2"), HasSubstr(kNorm))));
}

TEST_F(Api, ACallbackThatThrowsFailsAllAndTheNextLoadWorks) {
  options.on_progress = [&](const Progress& progress) {
    if (rank == 1 && progress.phase == "load") throw std::runtime_error("called off");
  };
  EXPECT_THAT([&] { load(checkpoint, options, MPI_COMM_WORLD); },
              ThrowsMessage<Error>(AllOf(HasSubstr("rank 1"), HasSubstr("called off"))));
  int64_t total = 0;
  options.on_progress = [&](const Progress& now) { total = std::max(total, now.bytes_total); };
  const Weights weights = load(checkpoint, options, MPI_COMM_WORLD);
  expect_slices(weights.tensors, ranks, rank);
  EXPECT_EQ(total, weights.report.bytes_read);
}

TEST_F(Api, DifferentCallsAreNamed) {
  const Weights weights = load(checkpoint, options, MPI_COMM_WORLD);
  const auto call = [&] {
    if (rank == 2) return save(weights, scratch / "saved", options, MPI_COMM_WORLD);
    load(checkpoint, options, MPI_COMM_WORLD);
  };
  EXPECT_THAT(call, ThrowsMessage<Error>(
                        AllOf(HasSubstr("is in 'load', and rank 2"), HasSubstr("is in 'save'"))));
}

TEST_F(Api, SaveWritesThePresentValues) {
  const std::filesystem::path saved = scratch / "saved";
  const Weights weights = load(checkpoint, options, MPI_COMM_WORLD);
  save(weights, saved, options, MPI_COMM_WORLD);
  expect_slices(load(saved, options).tensors, 1, 0);

  load_into(weights.tensors, write_version(1), options, MPI_COMM_WORLD);
  EXPECT_THROW(save(weights, saved, options, MPI_COMM_WORLD), Error);
  save(weights, saved, options, MPI_COMM_WORLD, Existing::replace);
  expect_slices(load(saved, options).tensors, 1, 0, 1);
}

TEST_F(Api, SaveRefusesOtherRanksAndOtherTensors) {
  Weights weights = load(checkpoint, options, MPI_COMM_WORLD);
  const auto save_on = [&](MPI_Comm comm) { save(weights, scratch / "saved", options, comm); };
  EXPECT_THAT([&] { save_on(MPI_COMM_SELF); },
              ThrowsMessage<Error>(HasSubstr("ranks that loaded")));
  if (rank == 1) weights.tensors[kNorm] = weights.at(kNorm).to(at::kHalf);
  EXPECT_THAT([&] { save_on(MPI_COMM_WORLD); }, ThrowsMessage<Error>(HasSubstr(kNorm)));
  EXPECT_FALSE(exists(scratch / "saved"));
}

}  // namespace
}  // namespace tpload
