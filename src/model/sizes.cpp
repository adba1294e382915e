#include "model/sizes.h"

#include <cmath>

#include "model/expression.h"

namespace tpload {

int64_t& Sizes::open_repeat(std::string_view size) {
  const auto [index, is_new] = indices_.emplace(dotted(size, "index"), 0);
  if (is_new) return index->second;
  throw refusal("the architecture repeats by ", in_quotes(size),
                " inside such a repeat; give the inner one a size of its own");
}

SortedJson Sizes::value(const std::string& expression) {
  const auto rows_of = [&](const std::string& tensor) {
    const auto rows = rows_(filled(tensor));
    return rows ? SortedJson(*rows) : SortedJson();
  };
  return evaluate(expression, {[&](const std::string& name) { return named(name); }, rows_of});
}

int64_t Sizes::count(const std::string& expression, int64_t least) {
  const SortedJson found = value(expression);
  const double number = found.is_number() ? found.get<double>() : -1;
  if (number < static_cast<double>(least) || number > 0x1p40 || number != std::floor(number)) {
    throw unusable(expression, found, cat("a whole number, ", least, " or more"));
  }
  return static_cast<int64_t>(number);
}

std::string Sizes::filled(const std::string& name) {
  std::string result;
  for (const std::string& component : split_text(name, '.')) {
    const std::string size(placeholder_in(component));
    result = dotted(result, size.empty() ? component : std::to_string(count(size, 0)));
  }
  return result;
}

bool Sizes::holds(const std::string& condition) {
  if (condition.empty()) return true;
  const SortedJson found = value(condition);
  if (!found.is_boolean() && !found.is_number()) throw unusable(condition, found, "true or false");
  return found.is_boolean() ? found.get<bool>() : found != 0;
}

/// Within its own definition, a size's name means the config's key.
SortedJson Sizes::named(const std::string& name) {
  if (const auto found = known_.find(name); found != known_.end()) return found->second;
  if (name.ends_with(".index") && architecture_.sizes.contains(name.substr(0, name.rfind('.')))) {
    ++index_reads_;
    const auto index = indices_.find(name);
    return index == indices_.end() ? SortedJson() : SortedJson(index->second);
  }
  if (const std::size_t dot = name.find('.'); dot != std::string::npos) {
    const auto part = parts_.find(name.substr(0, dot));
    if (part != parts_.end()) return part->second->named(name.substr(dot + 1));
  }
  const auto definition = architecture_.sizes.find(name);
  if (definition == architecture_.sizes.end() || !being_defined_.insert(name).second)
    return configured(name);
  // This bounds the depth of the recursion.
  if (constexpr std::size_t kLongestChain = 16; being_defined_.size() > kLongestChain)
    throw failure("sizes are defined through over ", kLongestChain, " others; simplify them");
  const int64_t reads_before = index_reads_;
  SortedJson found = within([&] { return printable(definition->second); },
                            [&] { return value(definition->second); });
  being_defined_.erase(name);
  if (index_reads_ == reads_before) known_[name] = found;
  return found;
}

SortedJson Sizes::configured(const std::string& key) const {
  const std::string path = dotted(section_, key);
  const auto fallback = architecture_.defaults.find(key);
  if (fallback != architecture_.defaults.end() && !config_.has(path))
    return parse_json(fallback->second);
  const SortedJson& found = config_.find(path);
  // Meta writes -1 for "ask the tokenizer".
  return found.is_number() && found < 0 ? SortedJson() : found;
}

Error Sizes::unusable(const std::string& expression, const SortedJson& found,
                      std::string_view need) const {
  const auto definition = architecture_.sizes.find(expression);
  return failure(
      in_quotes(expression),
      definition == architecture_.sizes.end() ? "" : cat(" (", printable(definition->second), ")"),
      " is ", found.is_null() ? "not given" : in_quotes(found.dump()), ", and must be ", need,
      "; correct the config");
}

}  // namespace tpload
