#include "model/names.h"

#include "core/text.h"

namespace tpload {
namespace {

/// Takes the first component off `name`.
std::string_view pop_component(std::string_view& name) {
  const std::string_view component = name.substr(0, name.find('.'));
  name.remove_prefix(std::min(component.size() + 1, name.size()));
  return component;
}

void append_component(std::string& name, std::string_view component) {
  if (!name.empty() && !component.empty()) name += '.';
  name += component;
}

}  // namespace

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
  std::string name;
  name.reserve(parent.size() + 1 + child.size());
  name += parent;
  append_component(name, child);
  return name;
}

std::string without_wrappers(std::string_view name) {
  std::string plain;
  plain.reserve(name.size());
  while (!name.empty()) {
    const std::string_view component = pop_component(name);
    const bool wraps_model = plain.empty() && (component == "module" || component == "llma");
    const bool wraps_layer = component == "_orig_mod" || component.ends_with("_wrapped_module");
    if (!wraps_model && !wraps_layer) append_component(plain, component);
  }
  return plain;
}

std::string_view placeholder_in(std::string_view component) {
  const bool braced = component.starts_with('{') && component.ends_with('}');
  return braced ? component.substr(1, component.size() - 2) : std::string_view();
}

NamePattern::NamePattern(std::string_view text) : components_(split_text(text, '.')) {}

std::optional<NamePattern::Match> NamePattern::match_start(std::string_view name) const {
  // Most attempts fail, so nothing is allocated before the outcome is known.
  std::string_view rest = name;
  for (const std::string& expected : components_) {
    const std::string_view component = pop_component(rest);
    if (placeholder_in(expected).empty() ? component != expected : !parse_integer(component))
      return std::nullopt;
  }
  Match match{{}, rest};
  for (const std::string& expected : components_) {
    const std::string_view component = pop_component(name);
    if (const std::string_view size = placeholder_in(expected); !size.empty())
      match.numbers.emplace(size, component);
  }
  return match;
}

std::string NamePattern::fill(const Numbers& numbers) const {
  std::string name;
  for (const std::string& component : components_) {
    const std::string_view size = placeholder_in(component);
    append_component(name, size.empty() ? std::string_view(component) : numbers.at(size));
  }
  return name;
}

}  // namespace tpload
