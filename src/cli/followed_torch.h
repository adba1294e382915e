#pragma once

namespace tpload {

/// The command loads no torch, yet casts as one does and uses its NCCL. That is the torch which
/// TPLOAD_TORCH_VERSION and TPLOAD_NCCL_LIBRARY describe, as the Python package sets them; else the
/// torch of the build; else the newest.
void follow_torch();

}  // namespace tpload
