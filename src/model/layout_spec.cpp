#include "model/layout_spec.h"

#include <set>

#include "core/json.h"
#include "core/text.h"

namespace tpload {
namespace {

std::set<std::string> placeholders_of(const NamePattern& pattern) {
  std::set<std::string> all;
  for (const std::string& component : pattern.components()) {
    if (!placeholder_in(component).empty()) all.emplace(placeholder_in(component));
  }
  return all;
}

LayoutSpec::Entry read_layout_entry(const std::string& name, const JsonField<Json>& field) {
  LayoutSpec::Entry entry{NamePattern(name)};
  if (field.raw().is_string()) {
    entry.sources.emplace_back(field.text());
  } else {
    field.allow_only({"from", "fuse", "interleave", "rotary", "transpose"});
    int ways = 0;
    for (const auto& [key, value] : field.members()) {
      if (key == "rotary" || key == "transpose") {
        (key == "rotary" ? entry.rotary : entry.transposed) = value.flag();
        continue;
      }
      ++ways;
      entry.interleaved = key == "interleave";
      for (const std::string& source : key == "from" ? std::vector{value.text()} : value.texts()) {
        entry.sources.emplace_back(source);
      }
    }
    if (ways != 1 || entry.sources.empty())
      field.reject("needs one of 'from', 'fuse' and 'interleave'");
    if (entry.rotary && (entry.sources.size() > 1 || entry.interleaved || entry.transposed)) {
      field.reject("'rotary' goes with a plain 'from' only");
    }
  }
  const std::set<std::string> own = placeholders_of(entry.name);
  const std::set<std::string> theirs = placeholders_of(entry.sources.front());
  for (const NamePattern& source : entry.sources) {
    if (placeholders_of(source) != theirs || !std::ranges::includes(theirs, own) ||
        theirs.size() > own.size() + 1) {
      field.reject("each source must have the name's placeholders, and at most one more");
    }
  }
  return entry;
}

}  // namespace

LayoutSpec LayoutSpec::under(const std::string& prefix) const {
  const auto move_under = [&](NamePattern& pattern) {
    pattern = NamePattern(dotted(prefix, join(pattern.components(), ".")));
  };
  LayoutSpec moved = *this;
  for (Entry& entry : moved.entries) {
    move_under(entry.name);
    std::ranges::for_each(entry.sources, move_under);
  }
  return moved;
}

void read_layouts(const JsonField<Json>& field, LayoutSpecs& layouts) {
  if (field.raw().is_null()) return layouts.clear();
  for (const auto& [name, given] : field.members()) {
    if (name == "*" && given.raw().is_null()) {
      std::erase_if(layouts, [&](const auto& each) { return !field.raw().contains(each.first); });
      continue;
    }
    if (name == "hf" || name == "native") given.reject("that layout cannot be redefined");
    if (given.raw().is_null()) {
      layouts.erase(name);
      continue;
    }
    LayoutSpec layout = layouts[name];
    for (const auto& member : given.members()) {
      const auto& [key, value] = member;
      if (key == "@extends") {
        if (!layouts.contains(value.text()))
          value.reject("there is no such layout before this one");
        layout = layouts.at(value.text());
      } else if (key == "@vocabulary_multiple") {
        layout.vocabulary_multiple = value.count();
        if (layout.vocabulary_multiple < 1 || layout.vocabulary_multiple > kMiB)
          value.reject("is out of range");
      } else if (key == "@leaves") {
        for (const auto& [own, theirs] : value.members()) layout.leaves[theirs.text()] = own;
      } else if (key.starts_with('@')) {
        value.reject("unknown key" + suggest(key, {"@extends", "@leaves", "@vocabulary_multiple"}));
      } else {
        std::erase_if(layout.entries, [&](const auto& entry) {
          return join(entry.name.components(), ".") == member.first;
        });
        if (!value.raw().is_null()) layout.entries.push_back(read_layout_entry(key, value));
      }
    }
    layouts[name] = std::move(layout);
  }
}

}  // namespace tpload
