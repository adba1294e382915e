#pragma once

#include "python/calls.h"
#include "transport/peers.h"

namespace tpload {

/// The ranks of a torch.distributed group, reached through a `tpload._group.GroupLink`. Call it
/// with the GIL; the result needs none.
std::unique_ptr<Peers> connect_group(nb::object link);

}  // namespace tpload
