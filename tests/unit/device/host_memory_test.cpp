#include "device/host_memory.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace tpload {

TEST(HostMemory, FreeingABlockReturnsItsPagesAndSparesItsNeighbours) {
  std::vector<Buffer> blocks = allocate_host_blocks({100, 8 * kMiB, 100});
  std::memset(blocks[0].get(), 1, 100);
  std::memset(blocks[1].get(), 2, 8 * kMiB);
  std::memset(blocks[2].get(), 3, 100);
  const auto middle_is_resident = [&] {
    unsigned char state = 0;
    EXPECT_EQ(mincore(blocks[0].get() + 4 * kMiB, getpagesize(), &state), 0);
    return (state & 1) != 0;
  };
  EXPECT_TRUE(middle_is_resident());
  blocks[1] = nullptr;
  EXPECT_FALSE(middle_is_resident());
  EXPECT_EQ(blocks[0].get()[99], std::byte{1});
  EXPECT_EQ(blocks[2].get()[0], std::byte{3});
}

TEST(HostMemory, SmallBlocksReturnTheirPageWithTheLastOfThem) {
  std::vector<Buffer> blocks = allocate_host_blocks(std::vector(64, 64 * kKiB));
  for (const Buffer& block : blocks) std::memset(block.get(), 1, 64 * kKiB);
  std::byte* first = blocks[0].get();
  for (int i = 1; i < 32; ++i) blocks[i] = nullptr;
  EXPECT_EQ(first[0], std::byte{1});
  blocks[0] = nullptr;
  unsigned char state = 0;
  ASSERT_EQ(mincore(first, getpagesize(), &state), 0);
  EXPECT_EQ(state & 1, 0);
  EXPECT_EQ(blocks[32].get()[0], std::byte{1});
}

}  // namespace tpload
