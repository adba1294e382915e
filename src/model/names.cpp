#include "model/names.h"

#include "core/text.h"

namespace tpload {

bool has_components(std::string_view name, std::string_view part) {
  if (part.empty()) return false;
  for (std::size_t at = name.find(part); at != std::string_view::npos;
       at = name.find(part, at + 1)) {
    const std::size_t end = at + part.size();
    if ((at == 0 || name[at - 1] == '.') && (end == name.size() || name[end] == '.')) return true;
  }
  return false;
}

std::string dotted(std::string_view parent, std::string_view child) {
  std::string name(parent);
  if (!parent.empty() && !child.empty()) name += '.';
  return name.append(child);
}

std::string_view placeholder_in(std::string_view component) {
  const bool braced = component.starts_with('{') && component.ends_with('}');
  return braced ? component.substr(1, component.size() - 2) : std::string_view();
}

NamePattern::NamePattern(std::string_view text) : components_(split_text(text, '.')) {}

std::optional<NamePattern::Match> NamePattern::match_start(std::string_view name) const {
  Match match{{}, name};
  for (const std::string& expected : components_) {
    const std::string_view component = match.rest.substr(0, match.rest.find('.'));
    if (const std::string_view size = placeholder_in(expected); !size.empty()) {
      if (!parse_integer(component)) return std::nullopt;
      match.numbers.emplace(size, component);
    } else if (component != expected) {
      return std::nullopt;
    }
    match.rest.remove_prefix(std::min(component.size() + 1, match.rest.size()));
  }
  return match;
}

std::string NamePattern::fill(const Numbers& numbers) const {
  std::string name;
  for (const std::string& component : components_) {
    const std::string size(placeholder_in(component));
    name = dotted(name, size.empty() ? component : numbers.at(size));
  }
  return name;
}

}  // namespace tpload
