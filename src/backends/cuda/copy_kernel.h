#pragma once

#include "device/cast_element.h"
#include "device/copy_loops.h"

// The one kernel: every copy and cast of a table. Its body is a function of block and thread
// numbers, so that tests run the same code on the host.

namespace tpload {

inline constexpr int kCopyThreads = 256;

/// How many packets each thread of a block moves.
inline constexpr int kPacketsPerThread = 4;
inline constexpr int kPacketsPerBlock = kCopyThreads * kPacketsPerThread;

/// The widest access that a thread can make.
inline constexpr int kVectorBytes = 16;

/// One copy. Its rows lie along the last axis, and are cut into packets: each a single element,
/// or as many as give whole vectors on both sides.
struct TableEntry {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  CopyLoops loops;
  int64_t first_block = 0;
  int64_t packets_in_row = 0;
  int64_t packets = 0;
  int element_bytes = 0;  ///< Of a copy that does not cast; else 0.
  DType from_dtype = DType::uint8;
  DType to_dtype = DType::uint8;
  bool in_vectors = false;
};

/// The kernel's argument. The pointers are the device's.
struct CopyTable {
  const TableEntry* entries = nullptr;
  bool* overflowed = nullptr;  ///< By entry; the kernel only ever sets one.
  int count = 0;
  int blocks = 0;
  bool fp64_rounds_once = false;
};

namespace copy_kernel {

template <class Element, int Count>
struct alignas(kVectorBytes) Packet {
  std::array<Element, Count> values;
};

template <class From, class To, class Convert>
TPLOAD_HOST_AND_GPU void move_packets(const TableEntry& entry, int64_t first,
                                      const Convert& convert) {
  constexpr int kCount = kVectorBytes / (sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
  const CopyAxis& row = entry.loops.axes[entry.loops.count - 1];
  const int64_t in_packet = entry.in_vectors ? kCount : 1;
  for (int turn = 0; turn < kPacketsPerThread; ++turn) {
    const int64_t packet = first + int64_t{turn} * kCopyThreads;
    if (packet >= entry.packets) return;
    int64_t rest = entry.loops.count == 1 ? 0 : packet / entry.packets_in_row;
    const int64_t column = (packet - rest * entry.packets_in_row) * in_packet;
    const std::byte* from = entry.from + column * row.from_stride;
    std::byte* to = entry.to + column * row.to_stride;
    for (int axis = entry.loops.count - 2; axis >= 0; --axis) {
      const CopyAxis& outer = entry.loops.axes[axis];
      const int64_t above = axis == 0 ? 0 : rest / outer.extent;
      from += (rest - above * outer.extent) * outer.from_stride;
      to += (rest - above * outer.extent) * outer.to_stride;
      rest = above;
    }
    if (entry.in_vectors && column + kCount <= row.extent) {
      const auto source = *reinterpret_cast<const Packet<From, kCount>*>(from);
      Packet<To, kCount> target;
      for (int i = 0; i < kCount; ++i) target.values[i] = convert(source.values[i]);
      *reinterpret_cast<Packet<To, kCount>*>(to) = target;
      continue;
    }
    for (int64_t i = 0; i < in_packet && column + i < row.extent; ++i)
      reinterpret_cast<To*>(to)[i] = convert(reinterpret_cast<const From*>(from)[i]);
  }
}

template <class Word>
TPLOAD_HOST_AND_GPU void copy_packets(const TableEntry& entry, int64_t first) {
  move_packets<Word, Word>(entry, first, [](Word word) { return word; });
}

/// False if a finite value became infinite.
TPLOAD_HOST_AND_GPU inline bool cast_packets(const TableEntry& entry, int64_t first,
                                             bool rounds_once) {
  return with_castable(entry.from_dtype, [&]<DType From>(DTypeConstant<From>) {
    return with_castable(entry.to_dtype, [&]<DType To>(DTypeConstant<To>) {
      bool finite = true;
      if constexpr (From != To) {
        move_packets<BitsOf<From>, BitsOf<To>>(entry, first, [&](BitsOf<From> value) {
          return cast_element<From, To>(value, rounds_once, finite);
        });
      }
      return finite;
    });
  });
}

TPLOAD_HOST_AND_GPU inline int entry_of(const CopyTable& table, int block) {
  int first = 0;
  for (int end = table.count; end - first > 1;) {
    const int middle = (first + end) / 2;
    (table.entries[middle].first_block <= block ? first : end) = middle;
  }
  return first;
}

}  // namespace copy_kernel

/// All that one thread of the grid does. No two threads write the same byte of a tensor.
TPLOAD_HOST_AND_GPU inline void run_copy_thread(const CopyTable& table, int block, int thread) {
  using namespace copy_kernel;
  if (table.count == 0) return;
  const int index = entry_of(table, block);
  const TableEntry& entry = table.entries[index];
  const int64_t first = (block - entry.first_block) * kPacketsPerBlock + thread;
  switch (entry.element_bytes) {
    case 1:
      return copy_packets<std::uint8_t>(entry, first);
    case 2:
      return copy_packets<std::uint16_t>(entry, first);
    case 4:
      return copy_packets<std::uint32_t>(entry, first);
    case 8:
      return copy_packets<std::uint64_t>(entry, first);
    default:
      if (!cast_packets(entry, first, table.fp64_rounds_once)) table.overflowed[index] = true;
  }
}

}  // namespace tpload
