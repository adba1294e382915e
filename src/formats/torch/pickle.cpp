#include "formats/torch/pickle.h"

#include <bit>

#include "formats/limits.h"

namespace tpload {
namespace {

/// Real pickles take about 3.
constexpr int64_t kStepsPerValue = 4;

/// The longest .metadata takes about 100 million.
constexpr int64_t kMostSteps = 120'000'000;

/// What an opcode does. Those from `none` on make a new value; small integers are shared.
enum class Action : std::uint8_t {
  unknown,
  stop,
  mark,
  drop,
  dup,
  remember,
  recall,
  append,
  set_items,
  build,
  zero,
  one,
  small_integer,
  none,
  unsigned_integer,
  signed_integer,
  decimal,
  real,
  text,
  sequence,
  dict,
  global,
  stack_global,
  call,
  persistent,
};

constexpr std::uint8_t kToMark = 0xff;

struct Opcode {
  enum class Argument : std::uint8_t { fixed, counted, line, two_lines };

  Action action = Action::unknown;
  std::uint8_t operands = 0;  ///< The values that it takes off the stack, or kToMark.
  std::uint8_t bytes = 0;     ///< Of a fixed argument, or of the count before another.
  Argument argument = Argument::fixed;
};

/// Protocols 1 to 5, with the names that Python's pickletools gives the codes.
constexpr std::array<Opcode, 256> kOpcodes = [] {
  using enum Action;
  constexpr auto kCounted = Opcode::Argument::counted;
  std::array<Opcode, 256> all{};
  all['.'] = {stop};            // STOP
  all['('] = {mark};            // MARK
  all[0x80] = {drop, 0, 1};     // PROTO
  all[0x95] = {drop, 0, 8};     // FRAME
  all['0'] = {drop, 1};         // POP
  all['1'] = {drop, kToMark};   // POP_MARK
  all['2'] = {dup};             // DUP
  all[0x94] = {remember};       // MEMOIZE
  all['q'] = {remember, 0, 1};  // BINPUT
  all['r'] = {remember, 0, 4};  // LONG_BINPUT
  all['h'] = {recall, 0, 1};    // BINGET
  all['j'] = {recall, 0, 4};    // LONG_BINGET

  all['N'] = {none};                             // NONE
  all[0x89] = {zero};                            // NEWFALSE
  all[0x88] = {one};                             // NEWTRUE
  all['K'] = {small_integer, 0, 1};              // BININT1
  all['M'] = {unsigned_integer, 0, 2};           // BININT2
  all['J'] = {signed_integer, 0, 4};             // BININT
  all[0x8a] = {signed_integer, 0, 1, kCounted};  // LONG1
  all[0x8b] = {signed_integer, 0, 4, kCounted};  // LONG4
  all['G'] = {real, 0, 8};                       // BINFLOAT

  all['I'] = all['L'] = {decimal, 0, 0, Opcode::Argument::line};  // INT, LONG

  all[0x8c] = all['C'] = all['U'] = {text, 0, 1, kCounted};    // SHORT_BIN{UNICODE,BYTES,STRING}
  all['X'] = all['B'] = all['T'] = {text, 0, 4, kCounted};     // BIN{UNICODE,BYTES,STRING}
  all[0x8d] = all[0x8e] = all[0x96] = {text, 0, 8, kCounted};  // BIN{UNICODE,BYTES}8, BYTEARRAY8

  all[')'] = all[']'] = all[0x8f] = {sequence};           // EMPTY_{TUPLE,LIST,SET}
  all[0x85] = {sequence, 1};                              // TUPLE1
  all[0x86] = {sequence, 2};                              // TUPLE2
  all[0x87] = {sequence, 3};                              // TUPLE3
  all['t'] = all['l'] = all[0x91] = {sequence, kToMark};  // TUPLE, LIST, FROZENSET
  all['a'] = {append, 1};                                 // APPEND
  all['e'] = all[0x90] = {append, kToMark};               // APPENDS, ADDITEMS
  all['}'] = {dict};                                      // EMPTY_DICT
  all['d'] = {dict, kToMark};                             // DICT
  all['s'] = {set_items, 2};                              // SETITEM
  all['u'] = {set_items, kToMark};                        // SETITEMS

  all['c'] = {global, 0, 0, Opcode::Argument::two_lines};  // GLOBAL
  all[0x93] = {stack_global, 2};                           // STACK_GLOBAL
  all['R'] = all[0x81] = {call, 2};                        // REDUCE, NEWOBJ
  all[0x92] = {call, 3};                                   // NEWOBJ_EX
  all['b'] = {build, 1};                                   // BUILD
  all['Q'] = {persistent, 1};                              // BINPERSID
  return all;
}();

/// Takes one step. Its argument comes without its length; a global's two lines keep their newlines.
std::pair<Opcode, std::string_view> next_pickle_step(ByteCursor& cursor) {
  const auto code = cursor.get<std::uint8_t>();
  const Opcode op = kOpcodes[code];
  if (op.action == Action::unknown) throw damaged_pickle(cat("has the unknown opcode ", int{code}));
  const std::string_view field = cursor.take(op.bytes);
  if (op.argument == Opcode::Argument::fixed) return {op, field};
  if (op.argument == Opcode::Argument::counted) return {op, cursor.take(little_endian(field))};
  if (op.argument == Opcode::Argument::line) return {op, cursor.take_line()};
  const std::string_view lines = cursor.rest();
  cursor.take_line();
  cursor.take_line();
  return {op, lines.substr(0, lines.size() - cursor.rest().size())};
}

/// Throws if the pickle at the cursor is cut short or past a limit. It builds nothing, so it is
/// quick whatever the pickle holds.
void check_pickle_limits(ByteCursor cursor, int64_t most_values) {
  const int64_t most_steps = std::min(kStepsPerValue * most_values, kMostSteps);
  int64_t values = 0;
  const std::string_view bytes = cursor.rest();
  std::size_t at = 0;
  for (int64_t steps = 0; steps < most_steps; ++steps) {
    const Opcode op = kOpcodes[at < bytes.size() ? static_cast<std::uint8_t>(bytes[at]) : 0];
    // Most steps have a fixed length, and need no more than a skip.
    const bool fixed = op.action != Action::unknown && op.argument == Opcode::Argument::fixed;
    if (fixed && op.bytes == 0) {
      ++at;
    } else if (fixed && op.bytes < bytes.size() - at) {
      at += 1 + op.bytes;
    } else {
      ByteCursor rest = cursor;
      rest.take(at);
      next_pickle_step(rest);
      at = bytes.size() - rest.rest().size();
    }
    if (op.action == Action::stop) return;
    if (op.action >= Action::none && ++values > most_values)
      throw oversized_pickle(most_values, "values");
  }
  throw oversized_pickle(most_steps, "steps");
}

}  // namespace

Error oversized_pickle(int64_t limit, std::string_view what) {
  return failure("its pickle is over tpload's limit of ", limit, ' ', what,
                 "; save the weights alone, or in several files");
}

Error overlong_pickle() { return oversized_pickle(Pickle::kLongest / kMiB, "MiB"); }

Error damaged_pickle(std::string_view cause) {
  return failure("its pickle ", cause, "; the file is damaged, or holds no state dict");
}

class Pickle::Machine {
 public:
  Machine(Pickle& pickle, int64_t most_values) : pickle_(pickle), most_values_(most_values) {}

  const PyValue* run(ByteCursor& cursor) {
    for (;;) {
      const auto [op, argument] = next_pickle_step(cursor);
      if (op.action == Action::stop) return pop(1).front();
      perform(op, argument);
    }
  }

 private:
  using Kind = PyValue::Kind;

  static constexpr std::size_t kMostGlobals = 100'000;
  static constexpr std::size_t kLongestGlobal = 512;

  void perform(Opcode op, std::string_view argument) {
    switch (op.action) {
      case Action::mark:
        return marks_.push_back(stack_.size());
      case Action::dup:
        return stack_.push_back(&top());
      case Action::remember:
        return remember(argument.empty() ? memo_.size() : little_endian(argument));
      case Action::recall:
        return recall(little_endian(argument));
      case Action::none:
        return push({});
      case Action::zero:
      case Action::one:
        return push_integer(op.action == Action::one ? 1 : 0);
      case Action::small_integer:
      case Action::unsigned_integer:
        return push_integer(static_cast<int64_t>(little_endian(argument)));
      case Action::signed_integer:
        return push_signed(argument);
      case Action::decimal:
        return push_decimal(argument);
      case Action::real:
        return push({.kind = Kind::real, .text = argument});
      case Action::text:
        return push({.kind = Kind::text, .text = argument.substr(0, kLongestName + 1)});
      case Action::global: {
        ByteCursor lines(argument, "pickle");
        const std::string_view module = lines.take_line();
        return push_global(module, lines.take_line());
      }
      default:
        return combine(op.action, op.operands == kToMark ? pop_to_mark() : pop(op.operands));
    }
  }

  void combine(Action action, std::vector<const PyValue*> operands) {
    switch (action) {
      case Action::sequence:
        return push({.kind = Kind::sequence, .items = std::move(operands)});
      case Action::dict:
        return push({.kind = Kind::dict, .items = std::move(operands)});
      case Action::append:
        return extend(operands);
      case Action::set_items:
        return set_items(operands);
      case Action::stack_global:
        return push_global(operands[0]->string(), operands[1]->string());
      case Action::persistent:
        return push({.kind = Kind::persistent, .arguments = operands[0]});
      case Action::call:
        push({.kind = Kind::call, .target = operands[0], .arguments = operands[1]});
        if (top().callee() == "collections.OrderedDict") fill_ordered_dict();
        return;
      case Action::build:
        top().state = operands[0];
        return;
      default:
        return;
    }
  }

  void push(PyValue value) { stack_.push_back(&pickle_.values_.emplace_back(std::move(value))); }

  /// Small numbers are most of a state dict's values, so they are shared.
  void push_integer(int64_t number) {
    const bool small = number >= 0 && number < std::ssize(small_integers_);
    if (small && small_integers_[number] != nullptr)
      return stack_.push_back(small_integers_[number]);
    push({Kind::integer, number});
    if (small) small_integers_[number] = stack_.back();
  }

  void push_signed(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) return push({Kind::other});
    int64_t number = !bytes.empty() && static_cast<signed char>(bytes.back()) < 0 ? -1 : 0;
    std::memcpy(&number, bytes.data(), bytes.size());
    push_integer(number);
  }

  void push_decimal(std::string_view digits) {
    if (digits.ends_with('L')) digits.remove_suffix(1);
    const auto number = parse_integer(digits);
    return number ? push_integer(*number) : push({Kind::other});
  }

  void push_global(std::string_view module, std::string_view name) {
    if (module.size() + name.size() > kLongestGlobal) {
      throw oversized_pickle(kLongestGlobal, "bytes for a class's name");
    }
    if (pickle_.global_names_.size() == kMostGlobals) {
      throw oversized_pickle(kMostGlobals, "classes");
    }
    std::string& dotted = pickle_.global_names_.emplace_back(module);
    dotted.append(".").append(name);
    push({.kind = Kind::global, .text = dotted});
  }

  PyValue& top() {
    if (stack_.empty()) throw damaged_pickle("takes from an empty stack");
    return *stack_.back();
  }

  std::vector<const PyValue*> pop(std::size_t count) {
    if (count > stack_.size()) throw damaged_pickle("takes from an empty stack");
    std::vector<const PyValue*> items(stack_.end() - static_cast<std::ptrdiff_t>(count),
                                      stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  std::vector<const PyValue*> pop_to_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) throw damaged_pickle("lacks a mark");
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  void extend(const std::vector<const PyValue*>& items) {
    std::vector<const PyValue*>& all = top().items;
    all.insert(all.end(), items.begin(), items.end());
  }

  void set_items(const std::vector<const PyValue*>& items) {
    if (top().kind == Kind::call) top().kind = Kind::keyed_call;
    extend(items);
  }

  /// Python 2 passes the members as a list of pairs; Python 3 sets them afterwards.
  void fill_ordered_dict() {
    set_items({});
    if (top().arguments->items.empty()) return;
    const std::vector<const PyValue*>& pairs = top().argument(0).items;
    // One list could fill any number of dicts.
    copied_pairs_ += std::ssize(pairs);
    if (copied_pairs_ > most_values_) throw oversized_pickle(most_values_, "values");
    for (const PyValue* pair : pairs) extend({&pair->item(0), &pair->item(1)});
  }

  void remember(std::size_t slot) {
    // Writers number the slots in order, one for a value at most.
    if (slot > 2 * pickle_.values_.size() + 256) throw damaged_pickle("remembers too many values");
    if (slot >= memo_.size()) memo_.resize(slot + 1);
    memo_[slot] = &top();
  }

  void recall(std::size_t slot) {
    if (slot >= memo_.size() || memo_[slot] == nullptr) throw damaged_pickle("recalls no value");
    stack_.push_back(memo_[slot]);
  }

  Pickle& pickle_;
  int64_t most_values_;
  int64_t copied_pairs_ = 0;
  std::vector<PyValue*> stack_;
  std::vector<std::size_t> marks_;
  std::vector<PyValue*> memo_;
  std::array<PyValue*, 256> small_integers_{};
};

Pickle::Pickle(ByteCursor& cursor, int64_t most_values) {
  check_pickle_limits(cursor, most_values);
  root_ = Machine(*this, most_values).run(cursor);
}

std::string_view PyValue::callee() const {
  return target != nullptr && target->kind == Kind::global ? target->text : "";
}

bool PyValue::is_mapping() const { return kind == Kind::dict || kind == Kind::keyed_call; }

std::optional<double> PyValue::real() const {
  if (kind == Kind::integer) return static_cast<double>(number);
  if (kind != Kind::real) return std::nullopt;
  std::uint64_t bits = 0;
  for (const char byte : text) bits = (bits << 8U) | static_cast<std::uint8_t>(byte);
  return std::bit_cast<double>(bits);
}

const PyValue* PyValue::find(std::string_view key) const {
  const PyValue* mapping = is_mapping() ? this : state;
  if (mapping == nullptr || !mapping->is_mapping()) return nullptr;
  const PyValue* found = nullptr;
  for (std::size_t i = 0; i + 1 < mapping->items.size(); i += 2) {
    if (mapping->items[i]->kind == Kind::text && mapping->items[i]->text == key) {
      found = mapping->items[i + 1];
    }
  }
  return found;
}

const PyValue& PyValue::at(std::string_view key) const {
  const PyValue* found = find(key);
  if (found == nullptr) throw damaged_pickle(cat("lacks ", in_quotes(key)));
  return *found;
}

const PyValue& PyValue::item(std::size_t index) const {
  if (kind != Kind::sequence || index >= items.size()) throw damaged_pickle("has a short tuple");
  return *items[index];
}

const PyValue& PyValue::argument(std::size_t index) const {
  if (arguments == nullptr) throw damaged_pickle("has a plain value where an object belongs");
  return arguments->item(index);
}

int64_t PyValue::count() const {
  if (kind != Kind::integer || number < 0) throw damaged_pickle("has a bad size, stride or offset");
  return checked_add(number, 0);
}

std::string_view PyValue::string() const {
  if (kind != Kind::text) throw damaged_pickle("has another value where a string belongs");
  check_name_length(text);
  return text;
}

Dims PyValue::dims() const {
  const PyValue& tuple = callee() == "torch.Size" ? argument(0) : *this;
  if (tuple.kind != Kind::sequence) throw damaged_pickle("has a bad shape");
  Dims dims;
  for (const PyValue* extent : tuple.items) dims.push_back(extent->count());
  return dims;
}

}  // namespace tpload
