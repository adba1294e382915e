#pragma once

#include "checkpoint/checkpoint.h"

namespace tpload {

/// Evenly spaced elements of a stored tensor, which fill a box of an assembled one.
struct Excerpt {
  std::size_t source = 0;  ///< Into the checkpoint's tensors.
  Dims first;              ///< The element of the source that lands at the box's origin.
  Box box;

  /// For each axis of the box: the source's axis that it runs along, and how far one step goes
  /// there. An axis of length 1 may have -1, for none.
  Dims axes;
  Dims steps;

  auto fields() { return std::tie(source, first, box, axes, steps); }
};

/// A tensor as a model holds it, where that is not how it is stored: under another name, stacked,
/// joined, cut, transposed or with its rows in another order. Its excerpts cover it exactly once.
struct Assembly {
  std::string name;
  Dims shape;
  std::vector<Excerpt> excerpts;

  auto fields() { return std::tie(name, shape, excerpts); }
};

/// The way back from a checkpoint with assemblies to the stored one, whose digests it records.
class Disassembly {
 public:
  using Visitor = std::function<void(std::size_t source, const Memory& part)>;

  /// `excerpts` has a list for each tensor of the checkpoint with assemblies.
  Disassembly(Checkpoint stored, std::vector<std::vector<Excerpt>> excerpts)
      : stored_(std::move(stored)), excerpts_(std::move(excerpts)) {}

  const Checkpoint& stored() const { return stored_; }
  const std::vector<Excerpt>& excerpts(std::size_t tensor) const { return excerpts_[tensor]; }

  /// `memory` holds a box of a tensor. Visits each of its elements once, in its source's
  /// coordinates.
  void for_each_part(std::size_t tensor, const Memory& memory, const Visitor& visit) const;

 private:
  Checkpoint stored_;
  std::vector<std::vector<Excerpt>> excerpts_;
};

/// Puts the assemblies in the place of the tensors that they draw on. No bytes move: their pieces
/// are other views of the same files. Gives the way back if the checkpoint records digests.
std::optional<Disassembly> assemble(Checkpoint& checkpoint, std::vector<Assembly> assemblies);

}  // namespace tpload
