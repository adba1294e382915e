#include <set>

#include "checkpoint/quantization.h"
#include "checkpoint/schemes.h"
#include "core/errors.h"

namespace tpload {
namespace {

struct StoredModule {
  const LogicalTensor* values = nullptr;  ///< The quantised ones, if it has any.
  std::string values_leaf;
  std::set<std::string> leaves;
};

/// Quantisers differ in these names.
std::string usual_leaf(const std::string& leaf) {
  if (leaf == "weight_scale_inv") return "weight_scale";
  return leaf == "weight_scale_2" ? "weight_global_scale" : leaf;
}

std::map<std::string, StoredModule> modules_by_weight(const Checkpoint& checkpoint) {
  std::map<std::string, StoredModule> modules;
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    if (is_castable(tensor.dtype) && !tensor.is_quantized_part) continue;
    auto [weight, leaf] = as_companion(checkpoint, tensor);
    const bool is_plain_weight = leaf.empty() && weight.ends_with(".weight") &&
                                 !is_castable(tensor.dtype) && tensor.shape.size() >= 2;
    StoredModule& module = modules[std::move(weight)];
    if (is_plain_weight || replaces_weight(leaf)) {
      module.values = &tensor;
      module.values_leaf = leaf;
    }
    module.leaves.insert(usual_leaf(leaf));
  }
  return modules;
}

std::vector<std::string> needed_leaves(const Scheme& scheme, const std::string& values_leaf,
                                       bool others_have_scales) {
  using enum Scheme::Form;
  if (values_leaf == "_blocks") return {"_scales"};
  if (scheme.form == gptq || scheme.form == awq)
    return values_leaf.empty() ? std::vector<std::string>()
                               : std::vector<std::string>{"scales", "qzeros"};
  // A model can be cast to fp8 with no scales at all.
  const bool is_bare = values_leaf.empty() && scheme.scale_inputs == 0 && !others_have_scales;
  if (scheme.form == unknown || scheme.form == exempt || is_bare) return {};
  std::vector<std::string> leaves{"weight_scale"};
  if (scheme.has_zero_points) leaves.emplace_back("weight_zero_point");
  if (scheme.has_global_scale) leaves.emplace_back("weight_global_scale");
  return leaves;
}

}  // namespace

void require_whole_modules(const Checkpoint& checkpoint) {
  const std::map<std::string, StoredModule> modules = modules_by_weight(checkpoint);
  const bool any_has_scale = std::ranges::any_of(
      modules, [](const auto& each) { return each.second.leaves.contains("weight_scale"); });
  const Schemes schemes(checkpoint.config);
  const Scheme undeclared{Scheme::Form::elements};
  for (const auto& [weight, module] : modules) {
    if (module.values == nullptr) continue;
    const bool is_undeclared = !checkpoint.config.is_quantized() && module.values_leaf.empty();
    const Scheme& scheme =
        is_undeclared ? undeclared : schemes.of(weight.substr(0, weight.rfind('.')), true);
    for (const std::string& leaf : needed_leaves(scheme, module.values_leaf, any_has_scale)) {
      if (module.leaves.contains(leaf)) continue;
      throw failure(printable(checkpoint.folder), ": tensor ", in_quotes(module.values->name),
                    " is quantised, and its module lacks its ",
                    leaf.find("zero") == std::string::npos ? "scale" : "zero points",
                    "; copy or download it again (--model none loads it unchecked)");
    }
  }
}

}  // namespace tpload
