#pragma once

#include <gmock/gmock.h>
#include <mpi.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

namespace tpload {

/// A test with a small fp32 Llama on disk, in which each element holds its tensor's base plus its
/// own position.
class TinyLlamaTest : public testing::Test {
 protected:
  struct Weight {
    std::vector<int64_t> shape;
    int axis = -1;  ///< That ranks split.
  };

  static constexpr const char* kEmbedding = "model.embed_tokens.weight";
  static constexpr const char* kDown = "model.layers.0.mlp.down_proj.weight";
  static constexpr const char* kNorm = "model.norm.weight";

  static const std::map<std::string, Weight>& all_weights() {
    static const std::map<std::string, Weight> weights{
        {kEmbedding, {{19, 12}, 0}},
        {"model.layers.0.input_layernorm.weight", {{12}}},
        {"model.layers.0.self_attn.q_proj.weight", {{12, 12}, 0}},
        {"model.layers.0.self_attn.k_proj.weight", {{12, 12}, 0}},
        {"model.layers.0.self_attn.v_proj.weight", {{12, 12}, 0}},
        {"model.layers.0.self_attn.o_proj.weight", {{12, 12}, 1}},
        {"model.layers.0.post_attention_layernorm.weight", {{12}}},
        {"model.layers.0.mlp.gate_proj.weight", {{18, 12}, 0}},
        {"model.layers.0.mlp.up_proj.weight", {{18, 12}, 0}},
        {kDown, {{12, 18}, 1}},
        {kNorm, {{12}}}};
    return weights;
  }

  static std::vector<float> values(const std::string& name, int version = 0) {
    const auto found = all_weights().find(name);
    const std::vector<int64_t>& shape = found->second.shape;
    std::vector<float> all(std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
    const int64_t base =
        1 + 20000 * int64_t{version} + 1000 * std::distance(all_weights().begin(), found);
    std::iota(all.begin(), all.end(), static_cast<float>(base));
    return all;
  }

  void SetUp() override {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int id = getpid();
    MPI_Bcast(&id, 1, MPI_INT, 0, MPI_COMM_WORLD);
    scratch = std::filesystem::temp_directory_path() / ("tpload-api-" + std::to_string(id));
    checkpoint = write_version(0);
  }

  void TearDown() override {
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) std::filesystem::remove_all(scratch);
  }

  /// Collective.
  std::filesystem::path write_version(int version) const {
    std::filesystem::path folder = scratch / std::to_string(version);
    if (rank == 0) write_files(folder, version);
    MPI_Barrier(MPI_COMM_WORLD);
    return folder;
  }

  int rank = 0;
  int ranks = 1;
  std::filesystem::path scratch;
  std::filesystem::path checkpoint;

 private:
  static void write_files(const std::filesystem::path& folder, int version) {
    std::filesystem::create_directories(folder);
    std::ofstream(folder / "config.json")
        << R"({"model_type": "llama", "hidden_size": 12, "num_attention_heads": 6, "vocab_size": 19,
               "intermediate_size": 18, "num_hidden_layers": 1, "tie_word_embeddings": true})";
    nlohmann::json entries;
    std::string data;
    for (const auto& [name, weight] : all_weights()) {
      const std::size_t begin = data.size();
      const std::vector<float> all = values(name, version);
      data.append(reinterpret_cast<const char*>(all.data()), all.size() * sizeof(float));
      entries[name] = {
          {"dtype", "F32"}, {"shape", weight.shape}, {"data_offsets", {begin, data.size()}}};
    }
    const std::string header = entries.dump();
    const std::uint64_t length = header.size();
    std::ofstream(folder / "model.safetensors", std::ios::binary)
        << std::string_view(reinterpret_cast<const char*>(&length), sizeof length) << header
        << data;
  }
};

}  // namespace tpload
