#include "formats/pickle_ops.h"

#include <array>

namespace tpload {
namespace {

/// Real pickles take about 3.
constexpr int64_t kStepsPerValue = 4;

/// The longest .metadata takes about 100 million.
constexpr int64_t kMostSteps = 120'000'000;

struct OpForm {
  enum class Argument : std::uint8_t { unknown, fixed, counted, two_lines };

  Argument argument = Argument::unknown;
  std::uint8_t bytes = 0;  ///< Of a fixed argument, or of the count before another.
  bool makes_value = false;
};

constexpr std::array<OpForm, 256> kOpForms = [] {
  using enum PickleOp;
  constexpr auto kFixed = OpForm::Argument::fixed;
  constexpr auto kCounted = OpForm::Argument::counted;
  std::array<OpForm, 256> forms{};
  const auto set = [&](OpForm form, std::initializer_list<PickleOp> ops) {
    for (const PickleOp op : ops) forms[static_cast<std::size_t>(op)] = form;
  };
  // Booleans and small integers are shared, so they make no value.
  set({kFixed, 0}, {mark, stop, pop, pop_mark, dup, memoize, newtrue, newfalse});
  set({kFixed, 0}, {append, appends, additems, setitem, setitems, build});
  set({kFixed, 1}, {proto, binget, binput, binint1});
  set({kFixed, 4}, {long_binget, long_binput});
  set({kFixed, 8}, {frame});
  set({kFixed, 0, true}, {none, empty_tuple, empty_list, empty_set, empty_dict});
  set({kFixed, 0, true}, {tuple1, tuple2, tuple3, tuple, list, frozenset, dict});
  set({kFixed, 0, true}, {stack_global, reduce, newobj, newobj_ex, binpersid});
  set({kFixed, 2, true}, {binint2});
  set({kFixed, 4, true}, {binint});
  set({kFixed, 8, true}, {binfloat});
  set({kCounted, 1, true}, {long1, short_binunicode, short_binbytes, short_binstring});
  set({kCounted, 4, true}, {long4, binunicode, binbytes, binstring});
  set({kCounted, 8, true}, {binunicode8, binbytes8, bytearray8});
  set({OpForm::Argument::two_lines, 0, true}, {global});
  return forms;
}();

const OpForm& form_of(PickleOp op) { return kOpForms[static_cast<std::size_t>(op)]; }

}  // namespace

Error oversized_pickle(int64_t limit, std::string_view what) {
  return failure("its pickle is over tpload's limit of ", limit, ' ', what,
                 "; save the weights alone, or in several files");
}

Error damaged_pickle(std::string_view cause) {
  return failure("its pickle ", cause, "; the file is damaged, or holds no state dict");
}

PickleStep next_pickle_step(ByteCursor& cursor) {
  const auto op = cursor.get<PickleOp>();
  const OpForm& form = form_of(op);
  const std::string_view field = cursor.take(form.bytes);
  if (form.argument == OpForm::Argument::fixed) return {op, field};
  if (form.argument == OpForm::Argument::counted) return {op, cursor.take(little_endian(field))};
  if (form.argument == OpForm::Argument::unknown) {
    throw damaged_pickle(cat("has the unknown opcode ", static_cast<int>(op)));
  }
  const std::string_view lines = cursor.rest();
  cursor.take_line();
  cursor.take_line();
  return {op, lines.substr(0, lines.size() - cursor.rest().size())};
}

void check_pickle_limits(ByteCursor cursor, int64_t most_values) {
  const int64_t most_steps = std::min(kStepsPerValue * most_values, kMostSteps);
  int64_t values = 0;
  const std::string_view bytes = cursor.rest();
  std::size_t at = 0;
  for (int64_t steps = 0; steps < most_steps; ++steps) {
    const auto op = at < bytes.size() ? static_cast<PickleOp>(bytes[at]) : PickleOp{};
    const OpForm form = form_of(op);
    // Most steps have a fixed length, and need no more than a skip.
    if (form.argument == OpForm::Argument::fixed && form.bytes == 0) {
      ++at;
    } else if (form.argument == OpForm::Argument::fixed && form.bytes < bytes.size() - at) {
      at += 1 + form.bytes;
    } else {
      ByteCursor rest = cursor;
      rest.take(at);
      next_pickle_step(rest);
      at = bytes.size() - rest.rest().size();
    }
    if (op == PickleOp::stop) return;
    if (form.makes_value && ++values > most_values) throw oversized_pickle(most_values, "values");
  }
  throw oversized_pickle(most_steps, "steps");
}

}  // namespace tpload
