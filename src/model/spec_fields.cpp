#include "model/spec_fields.h"

#include "core/errors.h"
#include "model/expression.h"

namespace tpload {
namespace {

std::string checked_expression(const SpecField& field,
                               const std::function<void(const std::string&)>& check_name) {
  const bool literal = field.raw().is_number() || field.raw().is_boolean();
  std::string text = literal ? field.raw().dump() : field.text();
  const auto value_of = [&](const std::string& name) {
    check_name(name);
    return SortedJson();
  };
  try {
    evaluate(text, {value_of, [](const std::string&) { return SortedJson(); }});
  } catch (const Error& error) {
    field.reject(error.what());
  }
  return text;
}

}  // namespace

std::string read_open_expression(const SpecField& field) {
  return checked_expression(field, [](const std::string&) {});
}

std::string read_expression(const SpecField& field, const Architecture& so_far) {
  return checked_expression(field, [&](const std::string& name) {
    const std::string size = name.ends_with(".index") ? name.substr(0, name.rfind('.')) : name;
    if (so_far.sizes.contains(size)) return;
    std::vector<std::string> known = keys_of(so_far.sizes);
    std::ranges::move(keys_of(so_far.splits), std::back_inserter(known));
    throw failure(in_quotes(name), " is not under 'sizes'", suggest(name, known));
  });
}

void check_placeholder(std::string_view component, const SpecField& field,
                       const Architecture& so_far) {
  const std::string size(placeholder_in(component));
  if (!size.empty()) require_key(so_far.sizes, "sizes", size, field);
}

}  // namespace tpload
