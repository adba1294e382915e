#pragma once

#include <any>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/view.h"

namespace tpload {

/// One of the caller's tensors, under one of its names.
struct Slot {
  std::string name;
  DType dtype = DType::uint8;
  Dims shape;

  struct Storage {
    std::byte* data = nullptr;
    Dims strides;  ///< In elements, as torch counts them.
    int gpu = -1;  ///< -1 for host memory.

    bool operator==(const Storage&) const = default;
  };
  std::optional<Storage> storage;  ///< Empty for a tensor that is still to be allocated.

  /// Which part of the whole tensor it is: along each axis, these runs, end to end.
  struct Region {
    Dims whole_shape;
    std::vector<std::vector<Range>> runs;

    bool operator==(const Region&) const = default;
  };
  std::optional<Region> region;  ///< If empty, its shape tells: the whole, or the rank's tp slice.

  /// Names that the caller's model ties have the same number here.
  std::optional<int> tie;

  /// Whether the model's own lists of modules to keep in fp32 name it.
  bool keep_fp32 = false;
  bool keep_fp32_strict = false;

  /// Requires storage.
  Memory memory() const {
    const Storage& held = storage.value();
    Dims strides;
    for (const int64_t elements : held.strides) strides.push_back(elements * width(dtype));
    return {held.data, {Box::whole(shape), 0, strides, dtype}};
  }
};

/// A caller's model, as far as loading cares.
struct Recipient {
  std::vector<Slot> slots;

  /// Whether a missing or an unexpected tensor is an error. A misshapen one always is.
  bool strict = true;

  /// The model's names may have this first component where the checkpoint's lack it, or lack it.
  std::string base_prefix;

  /// Whether the model is known to have no use for a stored tensor. May be empty.
  std::function<bool(const std::string& name)> ignores;

  /// Makes a contiguous tensor for a slot that has no storage, and returns its address. `gpu` is -1
  /// for host memory.
  std::function<std::byte*(std::size_t slot, DType dtype, int gpu)> allocate;

  /// Keeps all the tensors alive. It is leaked if a failure leaves something writing to them.
  std::any owner;
};

}  // namespace tpload
