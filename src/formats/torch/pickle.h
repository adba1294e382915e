#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/box.h"
#include "formats/torch/byte_cursor.h"

namespace tpload {

/// A Python value as plain data. Nothing is imported or called: a call is only written down.
struct PyValue {
  enum class Kind : std::uint8_t {
    none,
    integer,     ///< `number`; booleans too.
    text,        ///< `text`, cut one byte past the longest name; bytes too.
    sequence,    ///< `items`: a tuple, a list or a set.
    dict,        ///< `items`: a key, its value, and so on.
    global,      ///< `text`: "module.name".
    call,        ///< `target` was applied to `arguments`; then it got `items` and `state`.
    keyed_call,  ///< The same, where `items` are as a dict's.
    persistent,  ///< `arguments` is its id.
    real,        ///< `text` holds its bytes.
    other,       ///< An integer over 64 bits.
  };

  Kind kind = Kind::none;
  int64_t number = 0;
  std::string_view text;
  std::vector<const PyValue*> items;
  const PyValue* target = nullptr;
  const PyValue* arguments = nullptr;
  const PyValue* state = nullptr;

  /// The name of what was called; empty if this is no call of a global.
  std::string_view callee() const;

  /// A dict, or an object that was filled like one.
  bool is_mapping() const;

  /// Calls `visit(key, value)` for each member of a mapping.
  template <class Visit>
  void each_member(const Visit& visit) const {
    for (std::size_t i = 0; is_mapping() && i + 1 < items.size(); i += 2) {
      visit(*items[i], *items[i + 1]);
    }
  }

  /// Empty unless it is a float or an integer.
  std::optional<double> real() const;

  /// The value under a string key of a mapping, or in an object's attributes; else null.
  const PyValue* find(std::string_view key) const;

  // These throw if the value is of another kind.
  const PyValue& at(std::string_view key) const;
  const PyValue& item(std::size_t index) const;
  const PyValue& argument(std::size_t index) const;
  int64_t count() const;
  std::string_view string() const;

  /// A tuple of counts, or a torch.Size.
  Dims dims() const;
};

/// One pickle of protocol 2 to 5. Values may share parts, and may form cycles.
class Pickle {
 public:
  static constexpr int64_t kLongest = 64 * kMiB;

  /// A state dict takes about 10 for each tensor.
  static constexpr int64_t kMostValues = 1'500'000;

  /// Takes one pickle off the cursor, whose bytes must outlive this.
  explicit Pickle(ByteCursor& cursor, int64_t most_values = kMostValues);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PyValue& root() const { return *root_; }
  const std::deque<PyValue>& values() const { return values_; }

 private:
  class Machine;

  std::deque<PyValue> values_;
  std::deque<std::string> global_names_;
  const PyValue* root_ = nullptr;
};

Error damaged_pickle(std::string_view cause);
Error oversized_pickle(int64_t limit, std::string_view what);

/// For one of over `Pickle::kLongest` bytes.
Error overlong_pickle();

}  // namespace tpload
