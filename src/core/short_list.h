#pragma once

#include <initializer_list>
#include <vector>

namespace tpload {

/// A list that nearly always has one item, and then allocates nothing: each of a model's tensors
/// has several such lists.
template <class Item>
class ShortList {
 public:
  ShortList() = default;
  ShortList(std::initializer_list<Item> items) {
    for (const Item& item : items) push_back(item);
  }

  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  Item* begin() { return size_ > 1 ? several_.data() : &first_; }
  const Item* begin() const { return size_ > 1 ? several_.data() : &first_; }
  Item* end() { return begin() + size_; }
  const Item* end() const { return begin() + size_; }

  Item& operator[](std::size_t index) { return begin()[index]; }
  const Item& operator[](std::size_t index) const { return begin()[index]; }
  const Item& front() const { return *begin(); }

  void reserve(std::size_t count) {
    if (count > 1) several_.reserve(count);
  }

  void push_back(const Item& item) {
    if (size_ == 0) {
      first_ = item;
    } else {
      if (size_ == 1) several_.push_back(first_);
      several_.push_back(item);
    }
    ++size_;
  }

 private:
  Item first_{};
  std::size_t size_ = 0;
  std::vector<Item> several_;  ///< All the items, if there is more than one.
};

}  // namespace tpload
