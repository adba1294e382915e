#pragma once

#include <functional>

#include "checkpoint/checkpoint.h"

namespace tpload {

/// Where a checkpoint's elements lie in the tensors that `--layout hf` would give. Those are the
/// same for every format, layout and mesh, which makes them the ground for comparing.
class CanonicalMap {
 public:
  struct Tensor {
    std::string name;
    Dims shape;
    std::size_t holder = 0;  ///< The checkpoint's tensor that it lies in.
  };

  /// `part` is some of the memory. `positions` has its shape, and an offset and strides that count
  /// elements in `tensors()[canonical]`, row-major.
  using Visitor =
      std::function<void(std::size_t canonical, const Memory& part, const View& positions)>;

  explicit CanonicalMap(const Checkpoint& checkpoint);

  const std::vector<Tensor>& tensors() const { return tensors_; }

  /// `memory` holds a box of the checkpoint's tensor number `tensor`, in that tensor's coordinates.
  /// Each of its elements is visited once. Any thread may call this.
  void for_each_part(std::size_t tensor, const Memory& memory, const Visitor& visit) const;

 private:
  std::vector<Tensor> tensors_;

  /// For each of the checkpoint's tensors, pieces whose `file` is an index into `tensors_`.
  std::vector<std::vector<Piece>> positions_;
};

}  // namespace tpload
