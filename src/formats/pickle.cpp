#include "formats/pickle.h"

#include <array>
#include <bit>

namespace tpload {
namespace {

/// Twice what real pickles take.
constexpr int64_t kStepsPerValue = 6;

Error oversized_pickle(int64_t limit, std::string_view what) {
  return failure("its pickle is over tpload's limit of ", limit, ' ', what,
                 "; save the weights alone, or in several files");
}

Error damaged_pickle(std::string_view cause) {
  return failure("its pickle ", cause, "; the file is damaged, or holds no state dict");
}

// The opcodes, under the names that Python's pickletools gives them.
enum class Op : std::uint8_t {
  mark = '(',
  empty_tuple = ')',
  stop = '.',
  pop = '0',
  pop_mark = '1',
  dup = '2',
  binbytes = 'B',
  short_binbytes = 'C',
  binfloat = 'G',
  binint = 'J',
  binint1 = 'K',
  binint2 = 'M',
  none = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binstring = 'T',
  short_binstring = 'U',
  binunicode = 'X',
  empty_list = ']',
  append = 'a',
  build = 'b',
  global = 'c',
  dict = 'd',
  appends = 'e',
  binget = 'h',
  long_binget = 'j',
  list = 'l',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_dict = '}',
  proto = 0x80,
  newobj = 0x81,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  newtrue = 0x88,
  newfalse = 0x89,
  long1 = 0x8a,
  long4 = 0x8b,
  short_binunicode = 0x8c,
  binunicode8 = 0x8d,
  binbytes8 = 0x8e,
  empty_set = 0x8f,
  additems = 0x90,
  frozenset = 0x91,
  newobj_ex = 0x92,
  stack_global = 0x93,
  memoize = 0x94,
  frame = 0x95,
  bytearray8 = 0x96,
};

}  // namespace

class Pickle::Machine {
 public:
  Machine(Pickle& pickle, ByteCursor& cursor, int64_t most_values)
      : pickle_(pickle), in_(cursor), most_values_(most_values) {}

  const PyValue* run() {
    for (; steps_ < kStepsPerValue * most_values_; ++steps_) {
      const auto op = in_.get<Op>();
      if (op == Op::stop) return pop();
      if (!push_scalar(op) && !build_container(op) && !build_object(op) && !keep_books(op)) {
        throw damaged_pickle(cat("has the unknown opcode ", static_cast<int>(op)));
      }
    }
    throw oversized_pickle(kStepsPerValue * most_values_, "steps");
  }

 private:
  using Kind = PyValue::Kind;

  bool push_scalar(Op op) {
    switch (op) {
      case Op::none:
        return push({});
      case Op::newtrue:
        return push_integer(1);
      case Op::newfalse:
        return push_integer(0);
      case Op::binint:
        return push_integer(in_.get<std::int32_t>());
      case Op::binint1:
        return push_integer(in_.get<std::uint8_t>());
      case Op::binint2:
        return push_integer(in_.get<std::uint16_t>());
      case Op::long1:
        return push_long(sized<std::uint8_t>());
      case Op::long4:
        return push_long(sized<std::uint32_t>());
      case Op::binfloat:
        return push({.kind = Kind::real, .text = in_.take(8)});
      case Op::short_binunicode:
      case Op::short_binbytes:
      case Op::short_binstring:
        return push({.kind = Kind::text, .text = sized<std::uint8_t>()});
      case Op::binunicode:
      case Op::binbytes:
      case Op::binstring:
        return push({.kind = Kind::text, .text = sized<std::uint32_t>()});
      case Op::binunicode8:
      case Op::binbytes8:
      case Op::bytearray8:
        return push({.kind = Kind::text, .text = sized<std::uint64_t>()});
      default:
        return false;
    }
  }

  bool build_container(Op op) {
    switch (op) {
      case Op::empty_tuple:
      case Op::empty_list:
      case Op::empty_set:
        return push({Kind::sequence});
      case Op::empty_dict:
        return push({Kind::dict});
      case Op::tuple1:
        return push({.kind = Kind::sequence, .items = pop_last(1)});
      case Op::tuple2:
        return push({.kind = Kind::sequence, .items = pop_last(2)});
      case Op::tuple3:
        return push({.kind = Kind::sequence, .items = pop_last(3)});
      case Op::tuple:
      case Op::list:
      case Op::frozenset:
        return push({.kind = Kind::sequence, .items = pop_to_mark()});
      case Op::dict:
        return push({.kind = Kind::dict, .items = pop_to_mark()});
      case Op::append:
        return extend(pop_last(1));
      case Op::setitem:
        return set_items(pop_last(2));
      case Op::setitems:
        return set_items(pop_to_mark());
      case Op::appends:
      case Op::additems:
        return extend(pop_to_mark());
      default:
        return false;
    }
  }

  bool build_object(Op op) {
    switch (op) {
      case Op::global: {
        const std::string_view module = in_.take_line();
        return push_global(module, in_.take_line());
      }
      case Op::stack_global: {
        const auto names = pop_last(2);
        return push_global(names[0]->string(), names[1]->string());
      }
      case Op::reduce:
      case Op::newobj:
      case Op::newobj_ex: {
        const auto parts = pop_last(op == Op::newobj_ex ? 3 : 2);
        push({.kind = Kind::call, .target = parts[0], .arguments = parts[1]});
        if (top().callee() == "collections.OrderedDict") fill_ordered_dict();
        return true;
      }
      case Op::build: {
        const PyValue* state = pop();
        top().state = state;
        return true;
      }
      case Op::binpersid:
        return push({.kind = Kind::persistent, .arguments = pop()});
      default:
        return false;
    }
  }

  bool keep_books(Op op) {
    switch (op) {
      case Op::proto:
        in_.take(1);
        break;
      case Op::frame:
        in_.take(8);
        break;
      case Op::mark:
        marks_.push_back(stack_.size());
        break;
      case Op::pop:
        pop();
        break;
      case Op::pop_mark:
        pop_to_mark();
        break;
      case Op::dup:
        stack_.push_back(&top());
        break;
      case Op::binput:
        remember(in_.get<std::uint8_t>());
        break;
      case Op::long_binput:
        remember(in_.get<std::uint32_t>());
        break;
      case Op::memoize:
        remember(memo_.size());
        break;
      case Op::binget:
        recall(in_.get<std::uint8_t>());
        break;
      case Op::long_binget:
        recall(in_.get<std::uint32_t>());
        break;
      default:
        return false;
    }
    return true;
  }

  template <class Length>
  std::string_view sized() {
    return in_.take(in_.get<Length>());
  }

  bool push(PyValue value) {
    if (std::ssize(pickle_.values_) == most_values_) throw oversized_pickle(most_values_, "values");
    stack_.push_back(&pickle_.values_.emplace_back(std::move(value)));
    return true;
  }

  /// Small numbers are most of a state dict's values, so they are shared.
  bool push_integer(int64_t number) {
    const bool small = number >= 0 && number < std::ssize(small_integers_);
    if (small && small_integers_[number] != nullptr) {
      stack_.push_back(small_integers_[number]);
      return true;
    }
    push({Kind::integer, number});
    if (small) small_integers_[number] = stack_.back();
    return true;
  }

  bool push_long(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) return push({Kind::other});
    int64_t number = !bytes.empty() && static_cast<signed char>(bytes.back()) < 0 ? -1 : 0;
    std::memcpy(&number, bytes.data(), bytes.size());
    return push_integer(number);
  }

  bool push_global(std::string_view module, std::string_view name) {
    if (module.size() + name.size() > 512 || pickle_.global_names_.size() == 100'000) {
      throw damaged_pickle("names too many or too long classes");
    }
    const std::string& dotted = pickle_.global_names_.emplace_back(cat(module, '.', name));
    return push({.kind = Kind::global, .text = dotted});
  }

  PyValue& top() {
    if (stack_.empty()) throw damaged_pickle("takes from an empty stack");
    return *stack_.back();
  }

  const PyValue* pop() { return pop_last(1).front(); }

  std::vector<const PyValue*> pop_last(std::size_t count) {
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
    return pop_last(count);
  }

  bool extend(const std::vector<const PyValue*>& items) {
    std::vector<const PyValue*>& all = top().items;
    all.insert(all.end(), items.begin(), items.end());
    return true;
  }

  bool set_items(const std::vector<const PyValue*>& items) {
    if (top().kind == Kind::call) top().kind = Kind::keyed_call;
    return extend(items);
  }

  /// Python 2 passes the members as a list of pairs; Python 3 sets them afterwards.
  void fill_ordered_dict() {
    set_items({});
    if (top().arguments->items.empty()) return;
    for (const PyValue* pair : top().argument(0).items) {
      extend({&pair->item(0), &pair->item(1)});
      steps_ += 2;
    }
  }

  void remember(std::size_t slot) {
    if (static_cast<int64_t>(slot) > 2 * most_values_)
      throw damaged_pickle("remembers too many values");
    if (slot >= memo_.size()) memo_.resize(slot + 1);
    memo_[slot] = &top();
  }

  void recall(std::size_t slot) {
    if (slot >= memo_.size() || memo_[slot] == nullptr) throw damaged_pickle("recalls no value");
    stack_.push_back(memo_[slot]);
  }

  Pickle& pickle_;
  ByteCursor& in_;
  int64_t most_values_;
  int64_t steps_ = 0;
  std::vector<PyValue*> stack_;
  std::vector<std::size_t> marks_;
  std::vector<PyValue*> memo_;
  std::array<PyValue*, 256> small_integers_{};
};

Pickle::Pickle(ByteCursor& cursor, int64_t most_values) {
  root_ = Machine(*this, cursor, most_values).run();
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
