#pragma once

#include "job/job.h"

namespace tpload {

/// Collective. If rank 0 has a `path`, it writes every rank's timeline there, on its own clock, as
/// JSON in the Trace Event Format.
void write_trace(Job& job, const Timeline& timeline, const std::string& path);

}  // namespace tpload
