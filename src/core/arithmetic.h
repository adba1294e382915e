#pragma once

#include <cstdint>

namespace tpload {

using std::int64_t;

inline constexpr int64_t kKiB = int64_t{1} << 10;
inline constexpr int64_t kMiB = int64_t{1} << 20;
inline constexpr int64_t kGiB = int64_t{1} << 30;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return value / divisor + (value % divisor == 0 ? 0 : 1);
}
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }
constexpr int64_t round_down(int64_t value, int64_t unit) { return value / unit * unit; }

/// For numbers that come from a file: these throw where the result would overflow.
int64_t checked_add(int64_t a, int64_t b);
int64_t checked_multiply(int64_t a, int64_t b);

/// [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

/// Part `index` of `count` items dealt into `parts` runs; the first runs take one more.
constexpr Range dealt(int64_t count, int64_t parts, int64_t index) {
  const int64_t spare = count % parts;
  const int64_t begin = index * (count / parts) + (index < spare ? index : spare);
  return {begin, begin + count / parts + (index < spare ? 1 : 0)};
}

}  // namespace tpload
