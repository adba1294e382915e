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

  // These two are for a tensor that is still to be allocated.

  /// Whether the model's library has chosen `dtype`, so that only options that name it change it.
  bool dtype_is_final = false;

  static constexpr int kOnDisk = -2;
  std::optional<int>
      destination;  ///< A GPU, -1 for host memory, or `kOnDisk`. Else the rank's own.

  /// Where it is, or is to go.
  std::optional<int> whereabouts() const { return storage ? storage->gpu : destination; }

  /// All but its address, as bytes to compare.
  std::string outline() const;

  /// Requires storage.
  Memory memory() const {
    const Storage& held = storage.value();
    Dims strides;
    for (const int64_t elements : held.strides) strides.push_back(elements * width(dtype));
    return {held.data, {Box::whole(shape), 0, strides, dtype}};
  }
};

struct Adaptation;
struct Listing;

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

  /// How the model's own library would turn the stored tensors into the model's. May be empty.
  std::function<Adaptation(const Listing& stored)> adapt;

  /// Whether that is left to do all of it, from any layout that the library reads.
  bool adapts_alone = false;

  /// This rank's place among those that have a model, if some have none.
  struct Standing {
    int index = 0;
    int count = 1;
  };
  std::optional<Standing> standing;

  /// Keeps all the tensors alive. It is leaked if a failure leaves something writing to them.
  std::any owner;
};

}  // namespace tpload
