#pragma once

#include <cstddef>

#include "core/dtype.h"

namespace tpload {

/// Whether a finite value of `from` can become infinite in `to`.
constexpr bool can_overflow(DType from, DType to) {
  return from != to && is_castable(from) && from != DType::float16 &&
         (to == DType::float16 || width(to) < width(from));
}

/// On the way from fp64 to 16 bits, torch used to round twice, and now rounds once.
bool fp64_rounds_once();

/// For the whole process, which has one torch. Each door calls it before its first cast.
void set_fp64_rounds_once(bool once);

/// Just above a tie of fp16, and exactly on it in fp32: rounded once it exceeds 1, and twice it
/// is 1.
inline constexpr double kFp64RoundingProbe = 1 + 0x1p-11 + 0x1p-30;

/// Casts `count` adjacent elements to the bits that `torch.Tensor.to` gives. The dtypes differ and
/// are castable; the pointers need no alignment. False if a finite value became infinite.
bool cast_run(DType from, const std::byte* source, DType to, std::byte* target, int64_t count);

}  // namespace tpload
