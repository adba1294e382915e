#include "core/json.h"

#include <set>

#include "core/errors.h"

namespace tpload {
namespace {

constexpr int kDeepestJson = 64;
constexpr int64_t kMostJsonValues = 2'000'000;

/// Windows PowerShell writes UTF-16. Other characters than ASCII become JSON escapes.
std::string from_utf16(std::string_view text, bool big_endian) {
  std::string narrow;
  for (std::size_t i = 2; i + 1 < text.size(); i += 2) {
    const unsigned high = static_cast<unsigned char>(text[big_endian ? i : i + 1]);
    const unsigned code = high << 8U | static_cast<unsigned char>(text[big_endian ? i + 1 : i]);
    if (code < 0x80) {
      narrow += static_cast<char>(code);
    } else {
      narrow += "\\u" + cat(std::hex, 0x10000 + code).substr(1);
    }
  }
  return narrow;
}

/// The length of Python's spelling of a non-finite number at the start of `text`, or 0.
std::size_t non_finite_length(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word.size();
  }
  return 0;
}

/// Plain UTF-8 JSON, checked against the limits before the parser spends memory on it.
std::string normalized(std::string_view text, bool non_finite_is_null) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    return normalized(from_utf16(text, text[0] == '\xfe'), non_finite_is_null);
  }
  std::string plain;
  std::size_t copied = 0;
  int depth = 0;
  int64_t values = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      if (c == '\\') ++i;
      in_string = c != '"';
    } else if (c == '"') {
      in_string = true;
    } else if (c == ',') {
      ++values;
    } else if (c == '[' || c == '{') {
      ++values;
      if (++depth > kDeepestJson) throw failure("JSON nested over ", kDeepestJson, " deep");
    } else if (c == ']' || c == '}') {
      --depth;
    } else if (const std::size_t length =
                   non_finite_is_null ? non_finite_length(text.substr(i)) : 0) {
      plain.append(text.substr(copied, i - copied)).append("null");
      copied = i + length;
      i = copied - 1;
    }
  }
  if (values > kMostJsonValues) throw failure("JSON with over ", kMostJsonValues, " values");
  return plain.append(text.substr(copied));
}

template <class Value>
Value parse_as(std::string_view text, typename Value::parser_callback_t callback) {
  try {
    return Value::parse(normalized(text, std::is_same_v<Value, SortedJson>), std::move(callback));
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();
    throw failure("not valid JSON: ", printable(message.substr(message.find("] ") + 2, 300)));
  }
}

}  // namespace

SortedJson parse_json(std::string_view text) { return parse_as<SortedJson>(text, nullptr); }

Json parse_ordered_json(std::string_view text) {
  std::vector<std::set<std::string>> open_objects;
  return parse_as<Json>(text, [&](int /*depth*/, Json::parse_event_t event, Json& value) {
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event == Json::parse_event_t::key &&
        !open_objects.back().insert(value.get<std::string>()).second) {
      throw failure("key ", in_quotes(value.get<std::string>()), " is given twice; keep one");
    }
    return true;
  });
}

std::string dump_json(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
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
  std::vector<std::string> all;
  for (const JsonField& item : items()) all.push_back(item.text());
  return all;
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
