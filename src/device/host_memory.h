#pragma once

#include <vector>

#include "device/device.h"

namespace tpload {

/// Page-aligned and untouched, in huge pages where it is large enough.
Buffer map_host_memory(int64_t bytes);

/// For untouched memory from another allocator. Filling it then takes far fewer page faults.
void prefer_huge_pages(std::byte* data, int64_t bytes);

/// Blocks of these sizes, side by side in huge pages that whoever fills them touches first. A huge
/// page is given back once all its blocks are freed, so one live tensor does not hold all the
/// others.
std::vector<Buffer> allocate_host_blocks(const std::vector<int64_t>& sizes);

}  // namespace tpload
