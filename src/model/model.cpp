#include "model/model.h"

#include <cmath>
#include <set>
#include <unordered_map>

#include "core/errors.h"
#include "core/view.h"
#include "model/expression.h"

namespace tpload {
namespace {

constexpr std::size_t kMostModelEntries = 1'000'000;

/// Evaluates an architecture's expressions for one config.
class Sizes {
 public:
  Sizes(const Architecture& architecture, const ModelConfig& config, const StoredRows& rows)
      : definitions_(architecture.sizes), config_(config), rows_(rows) {}

  /// Makes "layers.index" mean `index` from now on.
  void set_index(std::string_view size, int64_t index) { known_[dotted(size, "index")] = index; }

  int64_t count(const std::string& expression, int64_t least) {
    const SortedJson value = of(expression);
    const double number = value.is_number() ? value.get<double>() : -1;
    if (number < static_cast<double>(least) || number > 0x1p40 || number != std::floor(number)) {
      throw unusable(expression, value, cat("a whole number, ", least, " or more"));
    }
    return static_cast<int64_t>(number);
  }

  bool holds(const std::string& condition) {
    if (condition.empty()) return true;
    const SortedJson value = of(condition);
    if (!value.is_boolean() && !value.is_number())
      throw unusable(condition, value, "true or false");
    return value.is_boolean() ? value.get<bool>() : value != 0;
  }

 private:
  Error unusable(const std::string& expression, const SortedJson& value,
                 std::string_view need) const {
    const auto definition = definitions_.find(expression);
    return failure(
        in_quotes(expression),
        definition == definitions_.end() ? "" : cat(" (", printable(definition->second), ")"),
        " is ", value.is_null() ? "not given" : in_quotes(value.dump()), ", and must be ", need,
        "; correct the config");
  }

  SortedJson of(const std::string& expression) {
    const auto rows_of = [&](const std::string& tensor) {
      const auto rows = rows_(tensor);
      return rows ? SortedJson(*rows) : SortedJson();
    };
    return evaluate(expression, {[&](const std::string& name) { return named(name); }, rows_of});
  }

  /// Within its own definition, a size's name means the config's key.
  SortedJson named(const std::string& name) {
    if (const auto found = known_.find(name); found != known_.end()) return found->second;
    const auto definition = definitions_.find(name);
    if (definition == definitions_.end() || !being_defined_.insert(name).second) {
      const SortedJson& value = config_.find(name);
      // Meta writes -1 for "ask the tokenizer".
      return value.is_number() && value < 0 ? SortedJson() : value;
    }
    const SortedJson value =
        within(printable(definition->second), [&] { return of(definition->second); });
    being_defined_.erase(name);
    return known_[name] = value;
  }

  const std::map<std::string, std::string>& definitions_;
  const ModelConfig& config_;
  const StoredRows& rows_;
  std::map<std::string, SortedJson> known_;
  std::set<std::string> being_defined_;
};

/// Unrolls the architecture's tree into modules and tensors.
class ModelBuilder {
 public:
  ModelBuilder(Model& model, const ModelConfig& config, const StoredRows& rows)
      : model_(model), sizes_(model.architecture, config, rows) {}

  void build() {
    add(model_.architecture.root, "", -1);
    resolve_ties();
  }

 private:
  using Node = Architecture::Node;

  void add(const Node& node, const std::string& name, int parent) {
    if (++entries_ > kMostModelEntries) {
      throw failure("describes over ", kMostModelEntries,
                    " modules and tensors; correct its sizes");
    }
    if (node.shape) return add_tensor(node, name, parent);
    if (!sizes_.holds(node.condition)) return;
    const int module = static_cast<int>(model_.modules.size());
    model_.modules.push_back({name, node.class_name, parent});
    for (const Node& child : node.children) {
      const std::string repeat(placeholder_in(child.component));
      if (repeat.empty()) add(child, dotted(name, child.component), module);
      for (int64_t i = 0, count = repeat.empty() ? 0 : sizes_.count(repeat, 0); i < count; ++i) {
        sizes_.set_index(repeat, i);
        add(child, dotted(name, std::to_string(i)), module);
      }
    }
  }

  void add_tensor(const Node& node, const std::string& name, int module) {
    // Every layer has the same shapes, and sharing their rules lets placement share its boxes.
    auto [known, fresh] = shaped_.try_emplace(&node);
    if (fresh) known->second = shaped(*node.shape);
    ModelTensor& tensor = model_.tensors.emplace_back(known->second);
    tensor.name = name;
    tensor.module = module;
    tensor.expected = sizes_.holds(node.condition);
    tensor.computed = node.computed;
    if (!node.tied_to.empty() && sizes_.holds(node.tie_condition)) {
      ties_.emplace_back(model_.tensors.size() - 1, node.tied_to);
    }
  }

  ModelTensor shaped(const std::vector<Architecture::AxisSpec>& axes) {
    ModelTensor tensor;
    for (const Architecture::AxisSpec& axis : axes) {
      if (!model_.architecture.splits.contains(axis.front())) {
        tensor.shape.push_back(sizes_.count(axis.front(), 0));
        continue;
      }
      SplitRule rule{tensor.shape.size()};
      int64_t extent = 0;
      for (const std::string& name : axis)
        extent += rule.sections.emplace_back(split(name)).extent();
      tensor.shape.push_back(extent);
      tensor.split = std::make_shared<SplitRule>(std::move(rule));
    }
    checked_bytes(tensor.shape, DType::float64);
    return tensor;
  }

  Split split(const std::string& name) {
    const Architecture::SplitSpec& spec = model_.architecture.splits.at(name);
    Split split{name, spec.kind, sizes_.count(spec.count, 1), sizes_.count(spec.unit, 1),
                sizes_.count(spec.groups, 1)};
    checked_multiply(split.count, split.unit);
    if (split.count % split.groups != 0) {
      throw failure("its ", split.count, " heads do not divide among ", split.groups,
                    " KV heads; correct the config");
    }
    return split;
  }

  void resolve_ties() {
    for (const auto& [member, name] : ties_) {
      ModelTensor& tensor = model_.tensors[member];
      const auto first = std::ranges::find(model_.tensors, name, &ModelTensor::name);
      if (first - model_.tensors.begin() >= static_cast<std::ptrdiff_t>(member) ||
          first->shape != tensor.shape || first->tied_to >= 0) {
        throw refusal("the architecture ties ", in_quotes(tensor.name), " to ", in_quotes(name),
                      ", which must be an earlier, untied tensor of the same shape");
      }
      tensor.tied_to = static_cast<int>(first - model_.tensors.begin());
    }
  }

  Model& model_;
  Sizes sizes_;
  std::size_t entries_ = 0;
  std::unordered_map<const Node*, ModelTensor> shaped_;
  std::vector<std::pair<std::size_t, std::string>> ties_;
};

}  // namespace

Model build_model(Architecture architecture, const ModelConfig& config, const StoredRows& rows) {
  Model model{std::move(architecture)};
  within(printable(config.path().empty() ? model.architecture.name : config.path()),
         [&] { ModelBuilder(model, config, rows).build(); });
  return model;
}

}  // namespace tpload
