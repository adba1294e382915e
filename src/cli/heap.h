#pragma once

namespace tpload {

/// Puts the main thread's heap in huge pages. With tens of thousands of tensors, faulting in small
/// pages and walking their tables is half of the set-up. The libraries leave the caller's heap be.
void use_huge_pages_for_heap();

}  // namespace tpload
