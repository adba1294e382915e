#include "core/arithmetic.h"

#include "core/errors.h"

namespace tpload {
namespace {

// Far above any real size, and far enough below 2^63 that sums of checked values cannot overflow.
constexpr int64_t kLargest = int64_t{1} << 56;

int64_t unless_overflowed(bool overflowed, int64_t result) {
  if (overflowed || result > kLargest || result < -kLargest) {
    throw failure("a size or offset overflows; the file is damaged");
  }
  return result;
}

}  // namespace

int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  const bool overflowed = __builtin_add_overflow(a, b, &sum);
  return unless_overflowed(overflowed, sum);
}

int64_t checked_multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  const bool overflowed = __builtin_mul_overflow(a, b, &product);
  return unless_overflowed(overflowed, product);
}

}  // namespace tpload
