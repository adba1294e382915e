#pragma once

#include <memory>
#include <string>

#include "transport/transport.h"

// GpuRuntime describes these calls. A send and its receive belong in the same round of exchanges,
// since NCCL connects two ranks in the first group that names them.

namespace tpload {

/// Such as "2.28.9".
std::string loaded_nccl_version();

std::string make_nccl_id();
std::unique_ptr<Transport> connect_nccl(int device, const std::string& id, int rank, int size);
std::unique_ptr<Transport> borrow_nccl(int device, void* communicator, int rank, int size);

}  // namespace tpload
