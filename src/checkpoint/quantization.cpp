#include "checkpoint/quantization.h"

#include <array>
#include <numeric>
#include <unordered_set>

#include "core/errors.h"
#include "core/json.h"

namespace tpload {
namespace {

constexpr std::string_view kWeightLeaf = "weight";
constexpr std::array<std::string_view, 9> kCompanionLeaves{
    "weight_scale_inv", "weight_scale", "input_scale", "qweight", "qzeros",
    "scales",           "g_idx",        "k_scale",     "v_scale"};

/// MXFP4 appends these to the name of a stack of experts.
constexpr std::array<std::string_view, 2> kCompanionSuffixes{"_blocks", "_scales"};

const SortedJson& setting(const ModelConfig& config, std::string_view key) {
  const SortedJson& own = config.find(dotted("quantization_config", key));
  return own.is_null() ? config.find(dotted("text_config.quantization_config", key)) : own;
}

int64_t positive_setting(const SortedJson& value, std::string_view key) {
  if (value.is_number_integer() && value > 0 && value <= kMiB) return value;
  throw failure("quantization_config: ", key, " is ", in_quotes(value.dump()),
                ", and must be a positive whole number");
}

/// An axis of a companion: one of the weight's, packed; or one of a fixed extent.
struct CompanionAxis {
  int from = -1;
  Packing packing;
  int64_t fixed = 0;

  auto operator<=>(const CompanionAxis&) const = default;
};
using CompanionShape = std::vector<CompanionAxis>;

constexpr int kOut = 0;
constexpr int kIn = 1;

CompanionShape as_stored(const Dims& shape) {
  CompanionShape axes;
  for (const int64_t extent : shape) axes.push_back({.fixed = extent});
  return axes;
}

/// transformers' key, or that of compressed-tensors.
std::optional<CompanionShape> declared_blocks(const ModelConfig& config) {
  for (const char* key : {"weight_block_size", "config_groups.group_0.weights.block_structure"}) {
    const SortedJson& size = setting(config, key);
    if (!size.is_array() || size.size() != 2) continue;
    return CompanionShape{{kOut, {positive_setting(size[0], key)}},
                          {kIn, {positive_setting(size[1], key)}}};
  }
  return std::nullopt;
}

std::optional<CompanionShape> fp8_scale(const ModelConfig& config, const StoredCompanion& stored) {
  if (stored.shape.size() == 2) {
    if (auto blocks = declared_blocks(config)) return blocks;
    // DeepSeek's own files come with no quantization_config.
    if (stored.leaf == "weight_scale_inv" && !config.is_quantized())
      return CompanionShape{{kOut, {128}}, {kIn, {128}}};
  }
  if (stored.shape.product() == 1) return as_stored(stored.shape);
  if (stored.shape.size() == 1) return CompanionShape{{kOut}};
  if (stored.shape.size() == 2 && stored.shape[1] == 1) return CompanionShape{{kOut}, {.fixed = 1}};
  return std::nullopt;
}

/// AWQ's other kernels pack other axes.
bool is_awq_gemm(const ModelConfig& config) {
  const SortedJson& version = setting(config, "version");
  const SortedJson& format = version.is_null() ? setting(config, "format") : version;
  return format.is_null() || format == "gemm" || format == "GEMM";
}

std::optional<CompanionShape> packed_integers(const ModelConfig& config, const std::string& leaf,
                                              const Dims& weight) {
  const SortedJson& method = setting(config, "quant_method");
  if (method != "gptq" && (method != "awq" || !is_awq_gemm(config))) return std::nullopt;
  const Packing words{32, positive_setting(setting(config, "bits"), "bits")};
  if (leaf == "g_idx") return CompanionShape{{kIn}};
  if (leaf == "qweight") {
    return method == "gptq" ? CompanionShape{{kIn, words}, {kOut}}
                            : CompanionShape{{kIn}, {kOut, words}};
  }
  const SortedJson& size = setting(config, "group_size");
  const int64_t group =
      size == -1 ? std::max<int64_t>(weight[kIn], 1) : positive_setting(size, "group_size");
  // Where a row may belong to any group, every rank needs all of them.
  const CompanionAxis groups = size == -1 || !has_ordered_groups(config)
                                   ? CompanionAxis{.fixed = ceil_div(weight[kIn], group)}
                                   : CompanionAxis{kIn, {group}};
  return CompanionShape{groups, {kOut, leaf == "qzeros" ? words : Packing()}};
}

/// Empty for a scheme that tpload does not know, whose tensors then have no rule.
std::optional<CompanionShape> companion_shape(const ModelConfig& config,
                                              const StoredCompanion& stored, const Dims& weight) {
  if (stored.leaf.starts_with('_')) {
    if (weight.size() != 3) return std::nullopt;
    // The plain stack is [experts, in, out]; 32 values share a scale, and fill 16 bytes.
    CompanionShape axes{{0}, {2}, {1, {32}}};
    if (stored.leaf == "_blocks") axes.push_back({.fixed = 16});
    return axes;
  }
  if (weight.size() != 2) return std::nullopt;
  if (stored.leaf.starts_with("weight_scale")) return fp8_scale(config, stored);
  if (!stored.leaf.ends_with("_scale")) return packed_integers(config, stored.leaf, weight);
  return stored.shape.product() == 1 ? std::optional(as_stored(stored.shape)) : std::nullopt;
}

/// The fewest rows that fill whole elements.
int64_t block_of(Packing packing) {
  return packing.rows / std::gcd(packing.rows, packing.elements);
}

class CompanionMaker {
 public:
  explicit CompanionMaker(const ModelConfig& config) : config_(config) {}

  /// Empty for a scheme that tpload does not know.
  std::optional<ModelTensor> make(const ModelTensor& weight, const StoredCompanion& stored) {
    const std::optional<CompanionShape>& axes = shape(stored, weight.shape);
    if (!axes) return std::nullopt;
    ModelTensor companion = weight;
    companion.name = CompanionName{"", stored.leaf}.beside(weight.name);
    companion.tied_to = -1;
    companion.shape = {};
    companion.split = nullptr;
    companion.companion = ModelTensor::Companion{};
    for (const auto& [from, packing, fixed] : *axes) {
      const int axis = companion.shape.size();
      if (weight.split && from == weight.split->axis)
        companion.split = rule(*weight.split, axis, packing);
      if (!weight.split && from == kOut)
        companion.companion = {axis, weight.shape[kOut] % block_of(packing) == 0};
      companion.shape.push_back(from < 0 ? fixed : packing.packed(weight.shape[from]));
    }
    return companion;
  }

 private:
  const std::optional<CompanionShape>& shape(const StoredCompanion& stored, const Dims& weight) {
    const auto [known, is_new] = shapes_.try_emplace({stored.leaf, stored.shape, weight});
    if (is_new) {
      known->second = within(printable(config_.path()),
                             [&] { return companion_shape(config_, stored, weight); });
    }
    return known->second;
  }

  std::shared_ptr<const SplitRule> rule(const SplitRule& of_weight, int axis, Packing packing) {
    auto& known = rules_[{&of_weight, axis, packing}];
    if (known) return known;
    SplitRule rule{axis, of_weight.sections};
    const int64_t block = block_of(packing);
    int64_t rows = 0;
    bool sections_share_a_block = false;
    for (const Split& section : rule.sections) {
      sections_share_a_block |= rows % block != 0;
      rows += section.rows();
    }
    if (sections_share_a_block)
      rule.sections = {{"sections that share a quantisation block", Split::Kind::rows, 1, rows}};
    for (Split& section : rule.sections) {
      section.packing = packing;
      section.block = block;
    }
    return known = std::make_shared<SplitRule>(std::move(rule));
  }

  const ModelConfig& config_;
  std::map<std::tuple<std::string, Dims, Dims>, std::optional<CompanionShape>> shapes_;
  std::map<std::tuple<const SplitRule*, int, Packing>, std::shared_ptr<const SplitRule>> rules_;
};

/// Tensors that share a split must be cut in the same places. So must splits that deal the same
/// things in units of their own, such as query heads and KV heads.
void keep_splits_to_blocks(Model& model) {
  using Identity = std::tuple<std::string, int64_t, int64_t>;
  const auto identity = [](const Split& split) {
    return Identity{split.name, split.count, split.unit};
  };
  const auto dealt_with = [](const Split& split) {
    const bool heads = split.kind == Split::Kind::heads || split.kind == Split::Kind::kv_heads;
    return Identity{heads ? "heads" : "rows", split.dealt_count(), 0};
  };
  std::map<const SplitRule*, std::shared_ptr<SplitRule>> rules;
  for (const ModelTensor& tensor : model.tensors) {
    if (tensor.split && !rules.contains(tensor.split.get()))
      rules[tensor.split.get()] = std::make_shared<SplitRule>(*tensor.split);
  }
  std::map<Identity, int64_t> blocks;
  std::map<Identity, int64_t> bundles;
  const auto widen = [](int64_t& common, int64_t value) {
    common = std::lcm(std::max<int64_t>(common, 1), value);
  };
  for (const auto& [old, rule] : rules) {
    for (const Split& split : rule->sections) {
      widen(blocks[identity(split)], split.block);
      widen(bundles[dealt_with(split)],
            split.block / std::gcd(split.block, split.rows() / split.dealt_count()));
    }
  }
  for (const auto& [old, rule] : rules) {
    for (Split& split : rule->sections) {
      split.block = blocks.at(identity(split));
      split.bundle = bundles.at(dealt_with(split));
    }
  }
  for (ModelTensor& tensor : model.tensors) {
    if (tensor.split) tensor.split = rules.at(tensor.split.get());
  }
}

std::string_view module_of(std::string_view name) { return name.substr(0, name.rfind('.') + 1); }

}  // namespace

std::string CompanionName::beside(const std::string& weight_name) const {
  if (leaf.starts_with('_')) return weight_name + leaf;
  if (!weight_name.ends_with(kWeightLeaf)) return cat(weight_name, '_', leaf);
  return weight_name.substr(0, weight_name.size() - kWeightLeaf.size()) + leaf;
}

std::optional<CompanionName> split_companion_name(const std::string& name) {
  // A stack of experts has "w13_weight_scale" beside "w13_weight".
  for (const std::string_view leaf : kCompanionLeaves) {
    if (name.size() <= leaf.size() || !name.ends_with(leaf)) continue;
    const std::string stem = name.substr(0, name.size() - leaf.size());
    if (stem.ends_with('.') || (stem.ends_with('_') && !stem.ends_with("_proj_"))) {
      return CompanionName{stem + std::string(kWeightLeaf), std::string(leaf)};
    }
  }
  for (const std::string_view suffix : kCompanionSuffixes) {
    if (name.ends_with(suffix))
      return CompanionName{name.substr(0, name.size() - suffix.size()), std::string(suffix)};
  }
  return std::nullopt;
}

CompanionName as_companion(const Checkpoint& checkpoint, const LogicalTensor& tensor) {
  const std::string name =
      tensor.rule < 0 ? without_wrappers(tensor.name) : checkpoint.model->tensors[tensor.rule].name;
  if (auto known = split_companion_name(name)) return std::move(*known);
  const std::string_view module = module_of(name);
  const std::string leaf = name.substr(module.size());
  if (!leaf.starts_with(cat(kWeightLeaf, '_'))) return {name, ""};
  return {cat(module, kWeightLeaf), leaf};
}

void add_companions(Model& model, const ModelConfig& config,
                    const std::vector<StoredCompanion>& companions) {
  // A fused weight's companion is listed once for each of the weight's stretches.
  std::vector<std::map<std::string_view, const StoredCompanion*>> by_weight(model.tensors.size());
  for (const StoredCompanion& stored : companions)
    by_weight[stored.weight].emplace(stored.leaf, &stored);
  CompanionMaker maker(config);
  std::vector<ModelTensor> tensors;
  tensors.reserve(model.tensors.size() + companions.size());
  std::vector<std::size_t> moved_to(model.tensors.size());
  for (std::size_t i = 0; i < model.tensors.size(); ++i) {
    moved_to[i] = tensors.size();
    const ModelTensor& plain = model.tensors[i];
    ModelTensor& weight = tensors.emplace_back(plain);  // The reserve keeps this valid.
    if (weight.tied_to >= 0) weight.tied_to = static_cast<int>(moved_to[weight.tied_to]);
    for (const auto& [leaf, stored] : by_weight[i]) {
      auto companion = maker.make(plain, *stored);
      if (!companion) continue;
      tensors.push_back(std::move(*companion));
      if (leaf != "qweight" && leaf != "_blocks") continue;
      // Packed words stand in the weight's place.
      weight.expected = false;
      weight.tied_to = -1;
    }
  }
  model.tensors = std::move(tensors);
  keep_splits_to_blocks(model);
}

bool has_ordered_groups(const ModelConfig& config) {
  const SortedJson& reordered = setting(config, "desc_act");
  return reordered.is_null() || reordered == false || reordered == 0;
}

void mark_quantized_parts(std::vector<LogicalTensor>& tensors) {
  std::unordered_set<std::string_view> quantized_modules;
  for (const LogicalTensor& tensor : tensors) {
    const std::string_view leaf =
        std::string_view(tensor.name).substr(module_of(tensor.name).size());
    if (!is_castable(tensor.dtype) && leaf.find(kWeightLeaf) != std::string_view::npos) {
      quantized_modules.insert(module_of(tensor.name));
    }
  }
  if (quantized_modules.empty()) return;
  for (LogicalTensor& tensor : tensors) {
    const std::string_view module = module_of(tensor.name);
    const bool beside_packed =
        !module.empty() && quantized_modules.contains(module) && !tensor.name.ends_with("bias");
    tensor.is_quantized_part = beside_packed || split_companion_name(tensor.name).has_value();
  }
}

}  // namespace tpload
