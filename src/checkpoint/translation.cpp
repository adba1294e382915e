#include "checkpoint/translation.h"

#include <fnmatch.h>

#include <cmath>

#include "model/builtin.h"
#include "model/expression.h"
#include "model/names.h"
#include "store/storage.h"

namespace tpload {
namespace {

bool is_switched_off(const SortedJson& value) {
  if (value.is_string()) return value.get_ref<const std::string&>().empty();
  return value.empty() || value == false || value == 0;
}

class Translator {
 public:
  Translator(std::string_view table, const ModelConfig& source, const ModelConfig& other,
             const std::optional<Model>& model)
      : table_(parse_ordered_json(builtin_settings_tables().at(table))),
        source_(source),
        other_(other),
        model_(model) {
    JsonField(table_).allow_only({"defaults", "values", "if", "write", "reals", "warn", "only_if",
                                  "only_off", "weights_only_off", "agrees", "harmless"});
  }

  Translation run() {
    for (const auto& item : section("values").items()) values_[item.key()] = value(item.value());
    result_.applies = holds(section("if"));
    for (const Json& block : section("write")) result_.written.update(written_object(block));
    for (const auto& item : section("warn").items()) {
      if (holds(item.value())) result_.warnings.push_back(item.key());
    }
    for (const auto& item : section("agrees").items()) {
      if (!holds(item.value())) result_.disputed.push_back(item.key());
    }
    find_lost();
    warn_of_unknown();
    return std::move(result_);
  }

 private:
  const Json& section(const char* name) const {
    static const Json absent = Json::object();
    return table_.contains(name) ? table_.at(name) : absent;
  }

  SortedJson setting(const std::string& key) {
    result_.consulted.insert(key);
    const Json& defaults = section("defaults");
    return !source_.has(key) && defaults.contains(key) ? SortedJson(defaults.at(key))
                                                       : source_.find(key);
  }

  SortedJson named(const std::string& name) {
    constexpr std::string_view kOther = "other.";
    if (name == "null") return {};
    if (name.starts_with(kOther)) return other_.find(name.substr(kOther.size()));
    const auto found = values_.find(name);
    return found == values_.end() ? setting(name) : found->second;
  }

  SortedJson rows(const std::string& name) const {
    if (!model_) return {};
    const auto tensor = std::ranges::find(model_->tensors, name, &ModelTensor::name);
    const bool known = tensor != model_->tensors.end() && tensor->expected;
    return known && !tensor->shape.empty() ? SortedJson(tensor->shape[0]) : SortedJson();
  }

  SortedJson value(const Json& expression) {
    const auto& text = expression.get_ref<const std::string&>();
    try {
      return evaluate(text, {[&](const std::string& name) { return named(name); },
                             [&](const std::string& name) { return rows(name); }});
    } catch (const Error& error) {
      throw failure(printable(source_.path()), ": ", text, ": ", error.what(),
                    "; correct the config");
    }
  }

  /// What is unknown, or of a kind that the condition did not foresee, does not hold.
  bool holds(const Json& condition) {
    try {
      return !is_switched_off(value(condition));
    } catch (const Error&) {
      return false;
    }
  }

  /// Even a block that does not apply is evaluated, so that the keys it names count as known.
  Json written_object(const Json& block) {
    Json object = Json::object();
    for (const auto& item : block.items()) {
      if (item.key() == "@if") continue;
      Json member = written_member(item.key(), item.value());
      if (item.value().is_null() || !member.empty()) object[item.key()] = std::move(member);
    }
    return !block.contains("@if") || holds(block.at("@if")) ? object : Json::object();
  }

  Json written_member(const std::string& key, const Json& rule) {
    if (rule.is_object()) return written_object(rule);
    if (rule.is_array()) return Json::array({written_member(key, rule.front())});
    Json result = rule.is_string() ? Json(value(rule)) : rule;
    if (!result.is_number()) return result;
    // Expressions know one kind of number, and transformers insists on the right one of two.
    const double number = result.get<double>();
    const Json& reals = section("reals");
    const bool is_whole = number == std::floor(number) && std::abs(number) < 0x1p53 &&
                          std::find(reals.begin(), reals.end(), key) == reals.end();
    return is_whole ? Json(static_cast<int64_t>(number)) : Json(number);
  }

  void lose(const std::string& key) {
    constexpr std::size_t kLongestShown = 120;
    const SortedJson found = setting(key);
    const std::string text = dump_json(Json(found), -1);
    const bool is_telling = found != true && found != 1 && text.size() <= kLongestShown;
    result_.lost.push_back(is_telling ? cat(key, '=', text) : key);
    lost_keys_.insert(key);
  }

  void find_lost() {
    const auto require_off = [&](const char* list) {
      for (const Json& key : section(list)) {
        if (!is_switched_off(setting(key))) lose(key);
      }
    };
    require_off("weights_only_off");
    result_.lost_in_weights = result_.lost;
    require_off("only_off");
    for (const auto& item : section("only_if").items()) {
      const bool is_set = !setting(item.key()).is_null();
      if (!holds(item.value()) && is_set) lose(item.key());
    }
  }

  void list_unknown(const SortedJson& object, const std::string& parent,
                    std::vector<std::string>& unknown) const {
    for (const auto& item : object.items()) {
      const std::string key = dotted(parent, item.key());
      const auto matches = [&](const Json& pattern) {
        return fnmatch(pattern.get_ref<const std::string&>().c_str(), key.c_str(), 0) == 0;
      };
      const Json& harmless = section("harmless");
      if (item.value().is_null() || lost_keys_.contains(key) ||
          std::any_of(harmless.begin(), harmless.end(), matches)) {
        continue;
      }
      if (item.value().is_object()) {
        list_unknown(item.value(), key, unknown);
      } else if (!result_.consulted.contains(key)) {
        unknown.push_back(key);
      }
    }
  }

  void warn_of_unknown() {
    std::vector<std::string> unknown;
    list_unknown(parse_json(source_.text()), "", unknown);
    if (unknown.empty()) return;
    // Only the first few are shown, and a flag that is off is the least likely to matter.
    std::ranges::stable_partition(
        unknown, [&](const std::string& key) { return !is_switched_off(source_.find(key)); });
    result_.warnings.push_back(cat("unknown settings in ", printable(name_of(source_.path())),
                                   " are not translated: ", listed_settings(unknown)));
  }

  const Json table_;
  const ModelConfig& source_;
  const ModelConfig& other_;
  const std::optional<Model>& model_;
  std::map<std::string, SortedJson> values_;
  std::set<std::string> lost_keys_;
  Translation result_;
};

}  // namespace

Translation translate(std::string_view table, const ModelConfig& source, const ModelConfig& other,
                      const std::optional<Model>& model) {
  return Translator(table, source, other, model).run();
}

std::string listed_settings(const std::vector<std::string>& settings) {
  constexpr std::size_t kMostShown = 8;
  return printable(join(settings, ", ", kMostShown));
}

Error untranslatable(std::string_view source, const std::vector<std::string>& lost) {
  return refusal(source, ": there is no translation for ", listed_settings(lost),
                 ", so the model would compute something else; put its own config.json beside ",
                 "the weights");
}

std::string unconfirmed_settings_warning(std::string_view source,
                                         const std::vector<std::string>& settings) {
  return cat("config.json is used as it is; check that it stands for these settings of ", source,
             ": ", listed_settings(settings));
}

}  // namespace tpload
