#include "formats/pickle.h"

#include <array>
#include <bit>

#include "formats/limits.h"
#include "formats/pickle_ops.h"

namespace tpload {

class Pickle::Machine {
 public:
  Machine(Pickle& pickle, int64_t most_values) : pickle_(pickle), most_values_(most_values) {}

  const PyValue* run(ByteCursor& cursor) {
    for (;;) {
      const auto [op, argument] = next_pickle_step(cursor);
      if (op == Op::stop) return pop();
      if (!push_scalar(op, argument) && !build_container(op) && !build_object(op, argument)) {
        keep_books(op, argument);
      }
    }
  }

 private:
  using Kind = PyValue::Kind;
  using Op = PickleOp;

  static constexpr std::size_t kMostGlobals = 100'000;
  static constexpr std::size_t kLongestGlobal = 512;

  bool push_scalar(Op op, std::string_view argument) {
    switch (op) {
      case Op::none:
        return push({});
      case Op::newtrue:
        return push_integer(1);
      case Op::newfalse:
        return push_integer(0);
      case Op::binint1:
      case Op::binint2:
        return push_integer(static_cast<int64_t>(little_endian(argument)));
      case Op::binint:
      case Op::long1:
      case Op::long4:
        return push_signed(argument);
      case Op::binfloat:
        return push({.kind = Kind::real, .text = argument});
      case Op::short_binunicode:
      case Op::short_binbytes:
      case Op::short_binstring:
      case Op::binunicode:
      case Op::binbytes:
      case Op::binstring:
      case Op::binunicode8:
      case Op::binbytes8:
      case Op::bytearray8:
        return push({.kind = Kind::text, .text = argument.substr(0, kLongestName + 1)});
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

  bool build_object(Op op, std::string_view argument) {
    switch (op) {
      case Op::global: {
        ByteCursor lines(argument, "pickle");
        const std::string_view module = lines.take_line();
        return push_global(module, lines.take_line());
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

  void keep_books(Op op, std::string_view argument) {
    switch (op) {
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
      case Op::long_binput:
        remember(little_endian(argument));
        break;
      case Op::memoize:
        remember(memo_.size());
        break;
      case Op::binget:
      case Op::long_binget:
        recall(little_endian(argument));
        break;
      default:  // The protocol's number and its frames change nothing here.
        break;
    }
  }

  bool push(PyValue value) {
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

  bool push_signed(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) return push({Kind::other});
    int64_t number = !bytes.empty() && static_cast<signed char>(bytes.back()) < 0 ? -1 : 0;
    std::memcpy(&number, bytes.data(), bytes.size());
    return push_integer(number);
  }

  bool push_global(std::string_view module, std::string_view name) {
    if (module.size() + name.size() > kLongestGlobal) {
      throw oversized_pickle(kLongestGlobal, "bytes for a class's name");
    }
    if (pickle_.global_names_.size() == kMostGlobals) {
      throw oversized_pickle(kMostGlobals, "classes");
    }
    std::string& dotted = pickle_.global_names_.emplace_back(module);
    dotted.append(".").append(name);
    return push({.kind = Kind::global, .text = dotted});
  }

  PyValue& top() {
    if (stack_.empty()) throw damaged_pickle("takes from an empty stack");
    return *stack_.back();
  }

  const PyValue* pop() {
    const PyValue* value = &top();
    stack_.pop_back();
    return value;
  }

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
