#pragma once

#include "formats/catalog.h"
#include "operations/doctor/checkup.h"

namespace tpload {

/// Reads for a short while, past the page cache where that works. Each rank starts at its own place
/// in the files, as in a load. Throws if a read fails.
Speed measure_reading(const std::vector<SourceFile>& files, int rank, int ranks, const Cpus& cpus);

}  // namespace tpload
