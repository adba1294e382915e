#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "core/arithmetic.h"

namespace tpload::stand_in {

/// What memory holds before anything is written to it.
inline constexpr std::byte kPoison{0xA5};

struct Block;

/// A checked range of a block. While it lives, freeing the block is misuse.
struct Region {
  std::shared_ptr<Block> block;
  int64_t offset = 0;
  int64_t size = 0;

  /// Where the bytes really are. Call it only when the work runs.
  std::span<std::byte> bytes() const;
};

/// On the current device; null if that is full. Host code that touches the address crashes. As with
/// torch's allocator, the block is fit for use only after earlier work on the default stream.
std::byte* allocate_on_device(int64_t bytes);
void free_on_device(std::byte* address);
int64_t free_device_bytes();

/// Host memory counts as a device's, under its own address, until it is reclaimed.
void lend(int device, std::byte* address, int64_t bytes);
void reclaim(std::byte* address);

void pin(void* address, int64_t bytes);
void unpin(void* address);

/// On the current device.
Region device_region(const void* address, int64_t bytes);
Region pinned_region(const void* address, int64_t bytes);

}  // namespace tpload::stand_in
