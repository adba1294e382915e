#include "pipeline/check/digest.h"

#include <bit>
#include <cstring>
#include <iomanip>
#include <span>

#include "core/text.h"
#include "device/copy.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace tpload {
namespace {

using std::uint32_t;
using std::uint64_t;

static_assert(std::endian::native == std::endian::little, "words are read as they lie in memory");

constexpr int64_t kWordBytes = 4;
constexpr int64_t kBlockWords = 1024;
constexpr int64_t kBlockBytes = kBlockWords * kWordBytes;

/// Output number `index` of SplitMix64, seeded with 0.
constexpr uint64_t split_mix(uint64_t index) {
  uint64_t bits = (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// Keys are odd, so that no change to one word can vanish modulo 2^64.
constexpr auto kWordKeys = [] {
  std::array<uint32_t, kBlockWords> keys{};
  for (std::size_t word = 0; word < keys.size(); ++word)
    keys[word] = static_cast<uint32_t>(split_mix(word) >> 32) | 1;
  return keys;
}();

constexpr uint64_t block_key(int64_t block) { return split_mix(kBlockWords + block) | 1; }

#if defined(__x86_64__)
constexpr int64_t kVectorWords = 8;

/// `words` is a multiple of kVectorWords.
__attribute__((target("avx2"))) uint64_t keyed_sum_avx2(const std::byte* data, const uint32_t* keys,
                                                        int64_t words) {
  __m256i even = _mm256_setzero_si256();
  __m256i odd = even;
  for (int64_t i = 0; i < words; i += kVectorWords) {
    // The processor's own prefetching stops at each 4 KiB.
    __builtin_prefetch(data + i * kWordBytes + kBlockBytes / 2);
    const __m256i word =
        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data + i * kWordBytes));
    const __m256i key = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(keys + i));
    even = _mm256_add_epi64(even, _mm256_mul_epu32(word, key));
    odd = _mm256_add_epi64(
        odd, _mm256_mul_epu32(_mm256_srli_epi64(word, 32), _mm256_srli_epi64(key, 32)));
  }
  std::array<uint64_t, 4> lanes{};
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(lanes.data()), _mm256_add_epi64(even, odd));
  return lanes[0] + lanes[1] + lanes[2] + lanes[3];
}
#endif

uint64_t keyed_sum(const std::byte* data, const uint32_t* keys, int64_t words) {
  uint64_t sum = 0;
  int64_t done = 0;
#if defined(__x86_64__)
  if (words >= kVectorWords && __builtin_cpu_supports("avx2")) {
    done = round_down(words, kVectorWords);
    sum = keyed_sum_avx2(data, keys, done);
  }
#endif
  for (; done < words; ++done) {
    uint32_t word = 0;
    std::memcpy(&word, data + done * kWordBytes, sizeof word);
    sum += uint64_t{word} * keys[done];
  }
  return sum;
}

/// For the few bytes that share a word with those of another part.
uint64_t keyed_sum_of_bytes(const std::byte* data, int64_t bytes, int64_t at) {
  uint64_t sum = 0;
  for (int64_t i = 0; i < bytes; ++i, ++at) {
    sum +=
        (std::to_integer<uint64_t>(data[i]) << (at % kWordBytes * 8)) * kWordKeys[at / kWordBytes];
  }
  return sum;
}

/// The bytes start `at` bytes into a block, and end within it.
uint64_t block_sum(const std::byte* data, int64_t bytes, int64_t at) {
  const int64_t head = std::min(round_up(at, kWordBytes) - at, bytes);
  const int64_t words = (bytes - head) / kWordBytes;
  const int64_t tail = head + words * kWordBytes;
  return keyed_sum_of_bytes(data, head, at) +
         keyed_sum(data + head, kWordKeys.data() + (at + head) / kWordBytes, words) +
         keyed_sum_of_bytes(data + tail, bytes - tail, at + tail);
}

/// From memory to positions in bytes, in the order of the positions.
CopyLoops keyed_loops(const View& memory, const View& positions) {
  std::array<CopyAxis, Dims::kMost> axes;
  for (int axis = 0; axis < memory.box.ndim(); ++axis)
    axes[axis] = {memory.box.shape[axis], memory.strides[axis],
                  positions.strides[axis] * width(memory.dtype)};
  std::ranges::sort(axes, std::greater(), &CopyAxis::to_stride);
  CopyLoops loops;
  for (const CopyAxis& axis : axes) loops.append(axis);
  return loops;
}

/// Along `axis`, positions are adjacent.
Digest digest_line(const std::byte* data, const CopyAxis& axis, int64_t position) {
  const int64_t element = axis.to_stride;
  if (axis.from_stride == element) return digest_bytes(data, axis.extent * element, position);
  std::array<std::byte, kBlockBytes> gathered;
  const int64_t most = kBlockBytes / element;
  Digest sum = 0;
  for (int64_t done = 0; done < axis.extent; done += most) {
    const CopyAxis part{std::min(most, axis.extent - done), axis.from_stride, element};
    copy_line(data + done * axis.from_stride, gathered.data(), part, element);
    sum += digest_bytes(gathered.data(), part.extent * element, position + done * element);
  }
  return sum;
}

Digest digest_axes(std::span<const CopyAxis> axes, int64_t element, const std::byte* data,
                   int64_t position) {
  if (axes.empty()) return digest_bytes(data, element, position);
  const CopyAxis& axis = axes.front();
  if (axes.size() == 1 && axis.to_stride == element) return digest_line(data, axis, position);
  Digest sum = 0;
  for (int64_t i = 0; i < axis.extent; ++i) {
    sum += digest_axes(axes.subspan(1), element, data + i * axis.from_stride,
                       position + i * axis.to_stride);
  }
  return sum;
}

}  // namespace

Digest digest_bytes(const std::byte* data, int64_t bytes, int64_t position) {
  Digest sum = 0;
  for (int64_t done = 0; done < bytes;) {
    const int64_t at = (position + done) % kBlockBytes;
    const int64_t count = std::min(kBlockBytes - at, bytes - done);
    sum += block_sum(data + done, count, at) * block_key((position + done) / kBlockBytes);
    done += count;
  }
  return sum;
}

Digest digest_bytes(std::string_view text, int64_t position) {
  return digest_bytes(reinterpret_cast<const std::byte*>(text.data()), std::ssize(text), position);
}

Digest digest_elements(const Memory& memory, const View& positions) {
  if (memory.view.box.elements() == 0) return 0;
  const int64_t element = width(memory.view.dtype);
  const CopyLoops loops = keyed_loops(memory.view, positions);
  return digest_axes(std::span(loops.axes).first(loops.count), element, memory.data(),
                     positions.offset * element);
}

Digest digest_box(const Memory& memory, const Dims& whole_shape) {
  return digest_elements(
      memory, View::dense(Box::whole(whole_shape), DType::uint8).narrowed(memory.view.box));
}

std::string digest_text(Digest digest) {
  return cat(std::hex, std::setw(16), std::setfill('0'), digest);
}

}  // namespace tpload
