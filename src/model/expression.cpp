#include "model/expression.h"

#include <array>
#include <cctype>
#include <cmath>

#include "core/errors.h"

namespace tpload {
namespace {

using Value = SortedJson;

/// From the loosest binding to the tightest. A longer sign stands before its own beginning.
constexpr std::array<std::array<std::string_view, 6>, 6> kOperators{
    {{"??"}, {"||"}, {"&&"}, {"==", "!=", "<=", ">=", "<", ">"}, {"+", "-"}, {"*", "/", "%"}}};

/// Those of one argument, of two, and of three.
constexpr std::array<std::array<std::string_view, 9>, 3> kFunctions{
    {{"floor", "ceil", "length", "first", "last", "rows", "stored", "known", "letters"},
     {"round_up", "has", "item"},
     {"if"}}};

double as_number(const Value& value) {
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  if (!value.is_number()) {
    // A quoted text in an expression need not be UTF-8.
    const std::string shown = value.dump(-1, ' ', false, Value::error_handler_t::replace);
    throw failure("expected a number, found ", in_quotes(shown));
  }
  return value.get<double>();
}

Value finite_or_unknown(double number) { return std::isfinite(number) ? Value(number) : Value(); }

Value apply_operator(std::string_view sign, const Value& left, const Value& right) {
  if (sign == "??") return left.is_null() ? right : left;
  if (left.is_null() || right.is_null()) return {};
  if (sign == "==" || sign == "!=") return (left == right) == (sign == "==");
  const double a = as_number(left);
  const double b = as_number(right);
  if (sign == "||") return a != 0 || b != 0;
  if (sign == "&&") return a != 0 && b != 0;
  if (sign[0] == '<') return sign == "<" ? a < b : a <= b;
  if (sign[0] == '>') return sign == ">" ? a > b : a >= b;
  if (sign == "+" || sign == "-") return finite_or_unknown(sign == "+" ? a + b : a - b);
  return finite_or_unknown(sign == "*" ? a * b : sign == "/" ? a / b : std::fmod(a, b));
}

/// One value stands for a whole list of its like, as configs give one size for every layer.
Value item_of(const Value& list, double place) {
  if (!list.is_array() && !list.is_string()) return list;
  const std::size_t size =
      list.is_array() ? list.size() : list.get_ref<const std::string&>().size();
  if (place < 0 || place >= static_cast<double>(size) || place != std::floor(place)) return {};
  const auto index = static_cast<std::size_t>(place);
  return list.is_array() ? list[index] : Value(list.get_ref<const std::string&>().substr(index, 1));
}

/// transformers pads the numbers of layers with zeros when it writes them as keys.
Value member_of(const Value& object, const Value& key) {
  for (const auto& [name, member] : object.items()) {
    if (key.is_string() ? key == name : parse_number(name) == as_number(key)) return member;
  }
  return {};
}

Value letters_of(const std::string& text) {
  Value letters = Value::array();
  for (const char letter : text) letters.push_back(std::string(1, letter));
  return letters;
}

/// A value that is no list counts as a list of one.
Value apply_function(std::string_view function, const Value& first, const Value& last) {
  if (last.is_null()) return {};
  if (function == "floor") return std::floor(as_number(first));
  if (function == "ceil") return std::ceil(as_number(first));
  if (function == "round_up") {
    return finite_or_unknown(std::ceil(as_number(first) / as_number(last)) * as_number(last));
  }
  if (function == "item")
    return first.is_object() ? member_of(first, last) : item_of(first, as_number(last));
  if (function == "letters") return letters_of(JsonField(first).text());
  if (function == "length") return first.size();
  if (function != "has")
    return first.empty() ? Value() : function == "first" ? first.front() : first.back();
  if (first.is_string()) {
    return first.get<std::string>().find(JsonField(last).text()) != std::string::npos;
  }
  return std::find(first.begin(), first.end(), last) != first.end();
}

class Evaluator {
 public:
  Evaluator(std::string_view text, const Scope& scope) : rest_(text), scope_(scope) {}

  Value whole() {
    Value value = binary(0);
    if (!rest_.empty()) throw failure("cannot read the expression from ", in_quotes(rest_));
    return value;
  }

 private:
  bool accept(std::string_view sign) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (sign.empty() || !rest_.starts_with(sign)) return false;
    rest_.remove_prefix(sign.size());
    return true;
  }

  void require(std::string_view sign) {
    if (!accept(sign)) throw failure("expected '", sign, "' before ", in_quotes(rest_));
  }

  Value binary(std::size_t level) {
    if (level == kOperators.size()) return operand();
    Value value = binary(level + 1);
    for (;;) {
      const auto& signs = kOperators[level];
      const auto* sign = std::ranges::find_if(signs, [&](auto next) { return accept(next); });
      if (sign == signs.end()) return value;
      value = apply_operator(*sign, value, binary(level + 1));
    }
  }

  Value operand() {
    if (accept("!")) return apply_operator("==", apply_operator("||", operand(), false), false);
    if (accept("(")) {
      Value value = binary(0);
      require(")");
      return value;
    }
    if (accept("'")) {
      std::string text(rest_.substr(0, rest_.find('\'')));
      rest_.remove_prefix(text.size());
      require("'");
      return text;
    }
    const std::string word(rest_.begin(), std::ranges::find_if(rest_, [](unsigned char c) {
                             return std::isalnum(c) == 0 && c != '_' && c != '.';
                           }));
    if (word.empty()) throw failure("expected a name or a number before ", in_quotes(rest_));
    rest_.remove_prefix(word.size());
    if (const auto number = parse_number(word)) return *number;
    if (word == "true" || word == "false") return word == "true";
    return accept("(") ? call(word) : scope_.value_of(word);
  }

  Value call(const std::string& function) {
    std::vector<Value> given;
    do {
      given.push_back(binary(0));
    } while (accept(","));
    require(")");
    if (given.size() > kFunctions.size() ||
        std::ranges::count(kFunctions[given.size() - 1], function) == 0) {
      throw failure("there is no function ", in_quotes(function), " of ",
                    counted(std::ssize(given), "argument"));
    }
    const Value& first = given.front();
    if (function == "known") return !first.is_null();
    if (first.is_null()) return {};
    if (function == "if") return given[as_number(first) != 0 ? 1 : 2];
    if (function != "rows" && function != "stored")
      return apply_function(function, first, given.back());
    Value rows = scope_.rows_of(JsonField(first).text());
    return function == "rows" ? rows : Value(!rows.is_null());
  }

  std::string_view rest_;
  const Scope& scope_;
};

}  // namespace

SortedJson evaluate(std::string_view expression, const Scope& scope) {
  // This also bounds the depth of the recursion.
  if (expression.size() > 500) throw failure("the expression is over 500 characters long");
  return Evaluator(expression, scope).whole();
}

}  // namespace tpload
