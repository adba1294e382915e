#include "memory.h"

#include <sys/mman.h>

#include <cstdint>
#include <map>
#include <vector>

#include "hardware.h"
#include "misuse.h"
#include "streams.h"

namespace tpload::stand_in {

struct Block {
  int device = 0;
  int64_t size = 0;
  std::byte* contents = nullptr;  ///< Null while earlier work may be using a device block.
  std::vector<std::byte> backing;
  bool freed = false;
};

namespace {

using Blocks = std::map<std::intptr_t, std::shared_ptr<Block>>;

struct Memories {
  Blocks on_devices;
  Blocks pinned;
  std::map<int, int64_t> used;
};

Memories& memories() {
  static auto& all = *new Memories;
  return all;
}

std::intptr_t number(const void* address) { return reinterpret_cast<std::intptr_t>(address); }

Region find_region(const Blocks& blocks, const void* address, int64_t bytes,
                   std::string_view kind) {
  auto entry = blocks.upper_bound(number(address));
  if (entry != blocks.begin()) {
    const auto& [start, block] = *--entry;
    const int64_t offset = number(address) - start;
    if (offset < block->size) {
      if (block->freed) misuse(kind, " memory was used after it was freed");
      if (offset + bytes > block->size) {
        misuse(bytes, " bytes at offset ", offset, " overrun a ", kind, " block of ", block->size);
      }
      return {block, offset, bytes};
    }
  }
  misuse("an asynchronous operation was given memory that is not ", kind, " memory");
}

Block& block_to_free(Blocks& blocks, const void* address, std::string_view kind) {
  const auto entry = blocks.find(number(address));
  if (entry == blocks.end() || entry->second->freed) misuse("freed what is not a ", kind, " block");
  if (entry->second.use_count() > 1) misuse(kind, " memory was freed while queued work uses it");
  require_no_nccl_group(entry->second->device, kind, " memory was freed");
  return *entry->second;
}

}  // namespace

std::span<std::byte> Region::bytes() const {
  if (block->contents == nullptr) {
    misuse("a fresh block was used without waiting for the stream that it was allocated on");
  }
  return {block->contents + offset, static_cast<std::size_t>(size)};
}

int64_t free_device_bytes() { return gpu_capacity() - memories().used[current_device()]; }

std::byte* allocate_on_device(int64_t bytes) {
  require_no_nccl_group(current_device(), "device memory was allocated");
  if (bytes > free_device_bytes()) return nullptr;
  // Never unmapped, so a stale pointer cannot come to mean another block.
  void* address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) return nullptr;
  auto& entry = memories().on_devices[number(address)];
  entry = std::make_shared<Block>(Block{current_device(), bytes});
  memories().used[current_device()] += bytes;
  usable_stream(nullptr).push([block = entry.get()] {
    if (block->freed) return true;
    block->backing.assign(block->size, kPoison);
    block->contents = block->backing.data();
    return true;
  });
  return static_cast<std::byte*>(address);
}

void free_on_device(std::byte* address) {
  Block& block = block_to_free(memories().on_devices, address, "device");
  memories().used[block.device] -= block.size;
  block = {.device = block.device, .size = block.size, .freed = true};
}

void lend(int device, std::byte* address, int64_t bytes) {
  if (bytes == 0) return;
  require_no_nccl_group(device, "device memory was allocated");
  memories().on_devices[number(address)] = std::make_shared<Block>(Block{device, bytes, address});
  memories().used[device] += bytes;
}

void reclaim(std::byte* address) {
  const auto entry = memories().on_devices.find(number(address));
  if (entry == memories().on_devices.end()) return;
  if (entry->second.use_count() > 1) misuse("device memory was freed while queued work uses it");
  memories().used[entry->second->device] -= entry->second->size;
  memories().on_devices.erase(entry);
}

void pin(void* address, int64_t bytes) {
  require_no_nccl_group(current_device(), "memory was pinned");
  auto block =
      std::make_shared<Block>(Block{current_device(), bytes, static_cast<std::byte*>(address)});
  if (!memories().pinned.emplace(number(address), block).second) misuse("memory was pinned twice");
}

void unpin(void* address) {
  block_to_free(memories().pinned, address, "pinned");
  memories().pinned.erase(number(address));
}

Region device_region(const void* address, int64_t bytes) {
  Region region = find_region(memories().on_devices, address, bytes, "device");
  if (region.block->device != current_device()) {
    misuse("memory of cuda:", region.block->device, " was used on cuda:", current_device());
  }
  return region;
}

Region pinned_region(const void* address, int64_t bytes) {
  return find_region(memories().pinned, address, bytes, "pinned");
}

}  // namespace tpload::stand_in
