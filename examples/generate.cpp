// Greedy generation with a tensor-parallel Llama or GPT-2, from a checkpoint of any sharding.
//
//   mpirun -np 3 example_generate FOLDER 1 2 3 [--count 8] [--logits FILE] [--uneven] [--cpu]
//
// The numbers are the prompt's token ids. --logits writes each step's logits as raw fp32.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/tensor.h>
#include <tpload/tpload.h>

#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

namespace {

using at::Tensor;

/// The little of config.json, or of Meta's params.json, that the weights' shapes do not tell.
struct Config {
  explicit Config(const std::filesystem::path& folder) {
    std::ifstream file(folder / (exists(folder / "config.json") ? "config.json" : "params.json"));
    const auto json = nlohmann::json::parse(file);
    const auto first = [&](std::initializer_list<const char*> keys, double otherwise) {
      for (const char* key : keys) {
        if (json.contains(key) && json[key].is_number()) return json[key].get<double>();
      }
      return otherwise;
    };
    const auto rope = json.value("rope_parameters", nlohmann::json::object());
    if (rope.value("rope_type", "default") != "default" || json.value("use_scaled_rope", false) ||
        !json.value("rope_scaling", nlohmann::json()).is_null()) {
      throw std::runtime_error("this example has no scaled rotary embeddings");
    }
    is_gpt2 = json.value("model_type", "") == "gpt2";
    layers = static_cast<int>(first({"num_hidden_layers", "n_layers", "n_layer"}, 0));
    const double heads = first({"num_attention_heads", "n_heads", "n_head"}, 1);
    head_dim = static_cast<int64_t>(
        first({"head_dim"}, first({"hidden_size", "dim", "n_embd"}, 0) / heads));
    vocabulary = static_cast<int64_t>(first({"vocab_size"}, -1));
    epsilon = first({"rms_norm_eps", "norm_eps", "layer_norm_epsilon"}, is_gpt2 ? 1e-5 : 1e-6);
    theta = first({"rope_theta"}, rope.value("rope_theta", 10000.0));
  }

  bool is_gpt2;
  int layers;
  int64_t head_dim;
  int64_t vocabulary;  ///< Llama 2's params.json gives -1.
  double epsilon;
  double theta;
};

/// Through host memory, so that any MPI will do. An engine would use NCCL.
Tensor sum_over_ranks(const Tensor& part) {
  const Tensor sum = part.cpu().contiguous();
  MPI_Allreduce(MPI_IN_PLACE, sum.data_ptr(), static_cast<int>(sum.numel()), MPI_FLOAT, MPI_SUM,
                MPI_COMM_WORLD);
  return sum.to(part.device());
}

class Model {
 public:
  Model(const std::filesystem::path& folder, const tpload::Options& options)
      : weights_(tpload::load(folder, options, MPI_COMM_WORLD)), config_(folder) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
  }

  /// Of the token that follows these.
  Tensor logits(const std::vector<int64_t>& tokens) const {
    const Tensor last = (config_.is_gpt2 ? gpt2(tokens) : llama(tokens))[-1];
    const Tensor own = weight("lm_head.weight").mv(last);
    Tensor all = own.new_zeros({ranks_, own.size(0)});
    all[rank_].copy_(own);
    all = sum_over_ranks(all).flatten().cpu();
    return config_.vocabulary > 0 ? all.slice(0, 0, config_.vocabulary) : all;  // Drops padding.
  }

 private:
  /// A checkpoint's names may have the base model's prefix, or lack it.
  const Tensor& weight(const std::string& name) const {
    const std::string longer = (config_.is_gpt2 ? "transformer." : "model.") + name;
    return weights_.at(weights_.contains(longer) ? longer : name);
  }

  /// Each rank has a run of the vocabulary, and adds zeros for the tokens outside it.
  Tensor embed(const Tensor& table, const std::vector<int64_t>& tokens) const {
    const Tensor rows = at::tensor(tokens).to(table.device()).sub(rank_ * table.size(0));
    const Tensor nearest = rows.clamp(0, table.size(0) - 1);
    return sum_over_ranks(table.index_select(0, nearest).mul(rows.eq(nearest).unsqueeze(1)));
  }

  /// From [tokens, heads x head_dim] to [heads, tokens, head_dim].
  Tensor heads(const Tensor& x) const {
    return x.reshape({x.size(0), -1, config_.head_dim}).transpose(0, 1);
  }

  static Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v) {
    const int64_t group = q.size(0) / k.size(0);
    return at::scaled_dot_product_attention(q, k.repeat_interleave(group, 0),
                                            v.repeat_interleave(group, 0), {}, 0, true)
        .transpose(0, 1)
        .flatten(1);
  }

  Tensor rotate(const Tensor& x) const {
    const Tensor exponents = at::arange(0, x.size(2), 2, x.options()).div(x.size(2));
    const Tensor angles =
        at::arange(x.size(1), x.options()).outer(exponents.mul(-std::log(config_.theta)).exp());
    const auto halves = x.chunk(2, -1);
    return at::cat({halves[0].mul(angles.cos()).sub(halves[1].mul(angles.sin())),
                    halves[1].mul(angles.cos()).add(halves[0].mul(angles.sin()))},
                   -1);
  }

  Tensor llama(const std::vector<int64_t>& tokens) const {
    Tensor x = embed(weight("embed_tokens.weight"), tokens);
    const auto norm = [&](const std::string& name) {
      return at::rms_norm(x, {x.size(1)}, weight(name + ".weight"), config_.epsilon);
    };
    for (int index = 0; index < config_.layers; ++index) {
      const std::string layer = "layers." + std::to_string(index) + '.';
      const auto project = [&](const char* name, const Tensor& input) {
        return input.mm(weight(layer + name + "_proj.weight").t());
      };
      Tensor y = norm(layer + "input_layernorm");
      y = attend(rotate(heads(project("self_attn.q", y))), rotate(heads(project("self_attn.k", y))),
                 heads(project("self_attn.v", y)));
      x.add_(sum_over_ranks(project("self_attn.o", y)));
      y = norm(layer + "post_attention_layernorm");
      y = at::silu(project("mlp.gate", y)).mul(project("mlp.up", y));
      x.add_(sum_over_ranks(project("mlp.down", y)));
    }
    return norm("norm");
  }

  Tensor gpt2(const std::vector<int64_t>& tokens) const {
    Tensor x = embed(weight("wte.weight"), tokens);
    x.add_(weight("wpe.weight").slice(0, 0, x.size(0)));
    const auto norm = [&](const std::string& name) {
      return at::layer_norm(x, {x.size(1)}, weight(name + ".weight"), weight(name + ".bias"),
                            config_.epsilon);
    };
    const auto widen = [&](const std::string& name, const Tensor& input) {
      return input.mm(weight(name + ".weight")).add(weight(name + ".bias"));
    };
    // Every rank has this bias whole, so it is added after the sum.
    const auto narrow = [&](const std::string& name, const Tensor& input) {
      return sum_over_ranks(input.mm(weight(name + ".weight"))).add(weight(name + ".bias"));
    };
    for (int index = 0; index < config_.layers; ++index) {
      const std::string layer = "h." + std::to_string(index) + '.';
      const auto qkv = widen(layer + "attn.c_attn", norm(layer + "ln_1")).chunk(3, -1);
      x.add_(narrow(layer + "attn.c_proj", attend(heads(qkv[0]), heads(qkv[1]), heads(qkv[2]))));
      const Tensor y = at::gelu(widen(layer + "mlp.c_fc", norm(layer + "ln_2")), "tanh");
      x.add_(narrow(layer + "mlp.c_proj", y));
    }
    return norm("ln_f");
  }

  tpload::Weights weights_;
  Config config_;
  int rank_ = 0;
  int ranks_ = 1;
};

void generate(const std::vector<std::string>& arguments, bool speaks) {
  tpload::Options options;
  options.dtype = "fp32";
  options.layout = "hf";
  std::vector<int64_t> tokens;
  int count = 8;
  std::ofstream logits_file;
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    if (arguments[i] == "--uneven") {
      options.uneven = true;
    } else if (arguments[i] == "--cpu") {
      options.device = tpload::DeviceKind::cpu;
    } else if (arguments[i] == "--count") {
      count = std::stoi(arguments.at(++i));
    } else if (arguments[i] == "--logits") {
      const std::string& path = arguments.at(++i);
      if (speaks) logits_file.open(path, std::ios::binary);
    } else {
      tokens.push_back(std::stoll(arguments[i]));
    }
  }
  if (tokens.empty()) throw std::runtime_error("give a checkpoint's folder, and some token ids");

  const Model model(arguments[0], options);
  for (int step = 0; step < count; ++step) {
    const Tensor logits = model.logits(tokens);
    tokens.push_back(logits.argmax().item<int64_t>());
    logits_file.write(static_cast<const char*>(logits.data_ptr()),
                      static_cast<std::streamsize>(logits.nbytes()));
    if (speaks) std::cout << tokens.back() << (step + 1 < count ? ' ' : '\n') << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  int status = 0;
  try {
    generate({argv + 1, argv + argc}, rank == 0);
  } catch (const std::exception& error) {
    if (rank == 0) std::cerr << "example_generate: " << error.what() << '\n';
    status = 1;
  }
  MPI_Finalize();
  return status;
}
