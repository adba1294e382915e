#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tpload {

/// Whether `part` is a run of whole dotted components of `name`: "wo" is in "mlp.wo.weight", and
/// not in "word_embeddings.weight".
bool has_components(std::string_view name, std::string_view part);

/// "a.b" from "a" and "b"; either may be empty.
std::string dotted(std::string_view parent, std::string_view child);

/// A stored name without the components that training wrappers add, such as "module.".
std::string without_wrappers(std::string_view name);

/// "layers" for "{layers}"; empty for any other component.
std::string_view placeholder_in(std::string_view component);

/// A dotted name in which a component such as "{layers}" stands for a number.
class NamePattern {
 public:
  using Numbers = std::map<std::string_view, std::string_view>;

  /// It points into the pattern and the name.
  struct Match {
    Numbers numbers;
    std::string_view rest;  ///< The components after those that matched.
  };

  explicit NamePattern(std::string_view text);

  const std::vector<std::string>& components() const { return components_; }

  /// Matches the first components of `name`.
  std::optional<Match> match_start(std::string_view name) const;

  /// Requires a number for each placeholder.
  std::string fill(const Numbers& numbers) const;

 private:
  std::vector<std::string> components_;
};

}  // namespace tpload
