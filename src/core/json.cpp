#include "core/json.h"

#include <set>

#include "core/errors.h"
#include "core/json_text.h"
#include "core/lists.h"

namespace tpload {
namespace {

/// A value takes up to 150 bytes in a tree, so a short text must not hold many.
int64_t most_values_in(std::string_view text) {
  return std::clamp<int64_t>(std::ssize(text) / 8, 1'000'000, kMostJsonValues);
}

Error syntax_error(const nlohmann::json::exception& error) {
  const std::string_view message = error.what();
  return failure("not valid JSON: ", printable(message.substr(message.find("] ") + 2, 300)));
}

/// The library's own builder searches an ordered object for each new key, which is quadratic.
class OrderedBuilder final : public nlohmann::json_sax<Json> {
 public:
  explicit OrderedBuilder(Json& root) : root_(root) {}

  bool null() override { return scalar(nullptr); }
  bool boolean(bool value) override { return scalar(value); }
  bool number_integer(int64_t value) override { return scalar(value); }
  bool number_unsigned(std::uint64_t value) override { return scalar(value); }
  bool number_float(double value, const std::string& /*text*/) override { return scalar(value); }
  bool string(std::string& text) override { return scalar(std::move(text)); }
  bool binary(binary_t& /*value*/) override { return scalar(nullptr); }
  bool start_object(std::size_t /*elements*/) override { return open(Json::object()); }
  bool start_array(std::size_t /*elements*/) override { return open(Json::array()); }
  bool end_object() override { return end_array(); }

  bool end_array() override {
    open_.pop_back();
    return true;
  }

  bool key(std::string& text) override {
    if (!open_.back().keys.insert(text).second) {
      throw failure("key ", in_quotes(text), " is given twice; keep one");
    }
    append_member(*open_.back().container, text, nullptr);
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    throw syntax_error(error);
  }

 private:
  struct Open {
    Json* container;
    std::set<std::string> keys;
  };

  Json& next_place() {
    if (open_.empty()) return root_;
    Json& container = *open_.back().container;
    return container.is_array() ? container.emplace_back() : container.back();
  }

  bool scalar(Json value) {
    next_place() = std::move(value);
    return true;
  }

  bool open(Json empty) {
    open_.push_back({&(next_place() = std::move(empty))});
    return true;
  }

  Json& root_;
  std::vector<Open> open_;
};

}  // namespace

std::string_view plain_json(std::string_view text, bool non_finite_is_null,
                            std::string& converted) {
  if (auto narrow = json_from_utf16(text)) text = converted = std::move(*narrow);
  check_json_limits(text, most_values_in(text));
  const auto mentions = [&](const char* word) { return text.find(word) != std::string_view::npos; };
  if (!non_finite_is_null || !(mentions("NaN") || mentions("Infinity"))) return text;
  if (auto finite = json_with_nulls(text)) text = converted = std::move(*finite);
  return text;
}

SortedJson parse_json(std::string_view text) {
  std::string converted;
  try {
    return SortedJson::parse(plain_json(text, true, converted));
  } catch (const nlohmann::json::exception& error) {
    throw syntax_error(error);
  }
}

Json parse_ordered_json(std::string_view text) {
  Json root;
  OrderedBuilder builder(root);
  std::string converted;
  Json::sax_parse(plain_json(text, false, converted), &builder);
  return root;
}

std::string dump_json(const Json& json, int indent) {
  return printable_json(json.dump(indent, ' ', false, Json::error_handler_t::replace));
}

Json to_json(const Dims& dims) { return std::vector<int64_t>(dims.begin(), dims.end()); }

void append_member(Json& object, std::string key, Json value) {
  auto& members = object.get_ref<Json::object_t&>();
  members.Container::emplace_back(std::move(key), std::move(value));
}

template <class Value>
void JsonField<Value>::reject(std::string_view reason) const {
  throw failure(path_.empty() ? "" : cat("key ", in_quotes(path_), ": "), reason);
}

template <class Value>
void JsonField<Value>::expect(bool holds, std::string_view what) const {
  if (holds) return;
  reject(
      cat("expected ", what, ", found ",
          value_->is_structured() ? cat("an ", value_->type_name()) : in_quotes(value_->dump())));
}

template <class Value>
JsonField<Value> JsonField<Value>::member(std::string_view key, const Value& value) const {
  return JsonField(value, (path_.empty() ? "" : path_ + "/") + std::string(key));
}

template <class Value>
std::optional<JsonField<Value>> JsonField<Value>::find(std::string_view key) const {
  expect(value_->is_object(), "an object");
  const auto found = value_->find(std::string(key));
  if (found == value_->end() || found->is_null()) return std::nullopt;
  return member(key, *found);
}

template <class Value>
JsonField<Value> JsonField<Value>::at(std::string_view key) const {
  auto found = find(key);
  if (!found) reject(cat("lacks the key ", in_quotes(key)));
  return *found;
}

template <class Value>
std::vector<std::pair<std::string, JsonField<Value>>> JsonField<Value>::members() const {
  expect(value_->is_object(), "an object");
  std::vector<std::pair<std::string, JsonField>> all;
  for (auto entry = value_->begin(); entry != value_->end(); ++entry) {
    all.emplace_back(entry.key(), member(entry.key(), *entry));
  }
  return all;
}

template <class Value>
std::vector<JsonField<Value>> JsonField<Value>::items() const {
  expect(value_->is_array(), "an array");
  std::vector<JsonField> all;
  for (const Value& item : *value_) all.push_back(member(std::to_string(all.size()), item));
  return all;
}

template <class Value>
std::string JsonField<Value>::text() const {
  expect(value_->is_string(), "a string");
  return value_->template get<std::string>();
}

template <class Value>
std::vector<std::string> JsonField<Value>::texts() const {
  return transformed(items(), &JsonField::text);
}

template <class Value>
bool JsonField<Value>::flag() const {
  expect(value_->is_boolean(), "true or false");
  return value_->template get<bool>();
}

template <class Value>
int64_t JsonField<Value>::count() const {
  const int64_t number = value_->is_number_integer() ? value_->template get<int64_t>() : -1;
  expect(number >= 0 && number <= int64_t{1} << 56, "a whole number, 0 or more");
  return number;
}

template <class Value>
Dims JsonField<Value>::dims() const {
  Dims all;
  for (const JsonField& item : items()) all.push_back(item.count());
  return all;
}

template <class Value>
void JsonField<Value>::allow_only(std::initializer_list<std::string_view> keys) const {
  for (const auto& [key, field] : members()) {
    if (std::find(keys.begin(), keys.end(), key) == keys.end()) {
      field.reject("unknown key" + suggest(key, {keys.begin(), keys.end()}));
    }
  }
}

template class JsonField<Json>;
template class JsonField<SortedJson>;

}  // namespace tpload
