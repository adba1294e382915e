#include "checkpoint/quantization.h"

#include <array>
#include <numeric>
#include <unordered_set>

#include "checkpoint/schemes.h"
#include "core/errors.h"

namespace tpload {
namespace {

constexpr std::string_view kWeightLeaf = "weight";

/// One that ends in another comes before it.
constexpr auto kCompanionLeaves = std::to_array<std::string_view>(
    {"weight_scale_inv", "weight_scale", "weight_scale_2", "weight_global_scale", "weight_packed",
     "weight_zero_point", "weight_shape", "weight_g_idx", "input_scale", "input_global_scale",
     "input_zero_point", "activation_scale", "qweight", "qzeros", "scales", "g_idx", "k_scale",
     "v_scale"});

/// MXFP4 appends these to the name of a stack of experts.
constexpr std::array<std::string_view, 2> kCompanionSuffixes{"_blocks", "_scales"};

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

/// Where an input may belong to any group, every rank needs all of them.
CompanionAxis groups_of(const Scheme& scheme, const Dims& weight) {
  if (scheme.scale_inputs == 0) return {.fixed = 1};
  if (!scheme.ordered) return {.fixed = ceil_div(weight[kIn], scheme.scale_inputs)};
  return {kIn, {scheme.scale_inputs}};
}

/// Also that of zero points which are not packed.
std::optional<CompanionShape> scale_shape(const Scheme& scheme, const Dims& stored,
                                          const Dims& weight) {
  if (scheme.scale_inputs > 0) {
    const CompanionAxis outputs{kOut, {scheme.scale_outputs}};
    const CompanionAxis inputs = groups_of(scheme, weight);
    if (stored.size() == 2) return CompanionShape{outputs, inputs};
    if (stored.size() == 4) return CompanionShape{outputs, {.fixed = 1}, inputs, {.fixed = 1}};
  }
  if (stored.product() == 1) return as_stored(stored);
  if (stored.size() == 1) return CompanionShape{{kOut}};
  if (stored.size() == 2 && stored[1] == 1) return CompanionShape{{kOut}, {.fixed = 1}};
  return std::nullopt;
}

std::optional<CompanionShape> gptq_or_awq_shape(const Scheme& scheme, const std::string& leaf,
                                                const Dims& weight) {
  const Packing words{32, scheme.bits};
  if (leaf == "g_idx") return CompanionShape{{kIn}};
  if (leaf == "qweight") {
    return scheme.form == Scheme::Form::gptq ? CompanionShape{{kIn, words}, {kOut}}
                                             : CompanionShape{{kIn}, {kOut, words}};
  }
  if (leaf != "qzeros" && leaf != "scales") return std::nullopt;
  return CompanionShape{groups_of(scheme, weight), {kOut, leaf == "qzeros" ? words : Packing()}};
}

/// The plain stack is [experts, in, out]; 32 values share a scale, and fill 16 bytes.
CompanionShape mxfp4_stack_shape(const std::string& leaf) {
  CompanionShape axes{{0}, {2}, {1, {32}}};
  if (leaf == "_blocks") axes.push_back({.fixed = 16});
  return axes;
}

/// Empty where tpload does not know the scheme, or this leaf of it; the tensor then has no rule.
std::optional<CompanionShape> companion_shape(const Scheme& scheme, const StoredCompanion& stored,
                                              const Dims& weight) {
  using enum Scheme::Form;
  const std::string& leaf = stored.leaf;
  if (leaf.starts_with('_'))
    return weight.size() == 3 ? std::optional(mxfp4_stack_shape(leaf)) : std::nullopt;
  if (weight.size() != 2) return std::nullopt;
  if (scheme.form == gptq || scheme.form == awq) {
    if (auto shape = gptq_or_awq_shape(scheme, leaf, weight)) return shape;
  }
  const Packing packing = scheme.form == words ? Packing{32, scheme.bits} : Packing{2, 1};
  if ((leaf == "weight_packed" && (scheme.form == words || scheme.form == pairs)) ||
      leaf == kWeightLeaf) {
    return CompanionShape{{kOut}, {kIn, packing}};
  }
  if (leaf == "weight_zero_point" && scheme.form == words && stored.dtype == DType::int32)
    return CompanionShape{{kOut, packing}, groups_of(scheme, weight)};
  if (leaf == "weight_scale" || leaf == "weight_scale_inv" || leaf == "weight_zero_point")
    return scale_shape(scheme, stored.shape, weight);
  if (leaf == "weight_g_idx" && !scheme.ordered) return CompanionShape{{kIn}};
  const bool is_one_value = stored.shape.product() == 1 && !leaf.starts_with('q');
  if (is_one_value || leaf == "weight_shape") return as_stored(stored.shape);
  return std::nullopt;
}

/// The fewest rows that fill whole elements.
int64_t block_of(Packing packing) {
  return packing.rows / std::gcd(packing.rows, packing.elements);
}

class CompanionMaker {
 public:
  /// Empty for a scheme that tpload does not know.
  std::optional<ModelTensor> make(const ModelTensor& weight, const Scheme& scheme,
                                  const StoredCompanion& stored) {
    const auto [known, is_new] =
        shapes_.try_emplace({&scheme, stored.leaf, stored.dtype, stored.shape, weight.shape});
    if (is_new) known->second = companion_shape(scheme, stored, weight.shape);
    const std::optional<CompanionShape>& axes = known->second;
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

  std::map<std::tuple<const Scheme*, std::string, DType, Dims, Dims>, std::optional<CompanionShape>>
      shapes_;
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

/// In an FP8 checkpoint, whose config need not say that its experts are FP4.
bool has_two_in_a_byte(const StoredCompanion& stored) {
  return stored.weight_dtype == DType::int8 || stored.weight_dtype == DType::uint8 ||
         stored.weight_dtype == DType::float4_e2m1fn_x2;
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

bool replaces_weight(std::string_view leaf) {
  return leaf == "qweight" || leaf == "weight_packed" || leaf == "_blocks";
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
  const Schemes schemes(config);
  // DeepSeek's own files come with no settings.
  const Scheme deepseek{.form = Scheme::Form::elements, .scale_outputs = 128, .scale_inputs = 128};
  const bool is_fp8 = schemes.name() == "fp8";
  CompanionMaker maker;
  std::vector<ModelTensor> tensors;
  tensors.reserve(model.tensors.size() + companions.size());
  std::vector<std::size_t> moved_to(model.tensors.size());
  for (std::size_t i = 0; i < model.tensors.size(); ++i) {
    moved_to[i] = tensors.size();
    const ModelTensor& plain = model.tensors[i];
    ModelTensor& weight = tensors.emplace_back(plain);  // The reserve keeps this valid.
    if (weight.tied_to >= 0) weight.tied_to = static_cast<int>(moved_to[weight.tied_to]);
    if (by_weight[i].empty()) continue;
    const bool is_fp4 = is_fp8 && plain.expert && has_two_in_a_byte(*by_weight[i].begin()->second);
    const Scheme& scheme = is_fp4 ? kFp4Experts
                           : !config.is_quantized() && by_weight[i].contains("weight_scale_inv")
                               ? deepseek
                               : schemes.of(plain.name.substr(0, plain.name.rfind('.')), true);
    if (is_fp4 ||
        (scheme.form == Scheme::Form::pairs_in_place && by_weight[i].contains("weight_scale"))) {
      weight = maker.make(plain, scheme, {.leaf = std::string(kWeightLeaf)}).value_or(weight);
      weight.companion.reset();
    }
    for (const auto& [leaf, stored] : by_weight[i]) {
      auto companion = maker.make(plain, scheme, *stored);
      if (!companion) continue;
      tensors.push_back(std::move(*companion));
      if (!replaces_weight(leaf)) continue;
      weight.expected = false;
      weight.tied_to = -1;
    }
  }
  model.tensors = std::move(tensors);
  keep_splits_to_blocks(model);
}

bool has_ordered_groups(const ModelConfig& config) { return Schemes(config).are_all_ordered(); }

bool is_cache_scale(const LogicalTensor& tensor) {
  const auto is_leaf = [&](std::string_view leaf) { return tensor.name.ends_with(leaf); };
  return tensor.shape.product() == 1 &&
         std::ranges::any_of(std::array{".q_scale", ".k_scale", ".v_scale"}, is_leaf);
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
