#pragma once

#include <tpload/report.h>

#include "pipeline/move/mover.h"

namespace tpload {

/// What a rank notes as it works.
struct Journal {
  std::vector<std::string> warnings;
  std::string trace_path;
  Timeline timeline;
  double started_at = now();
};

/// The pipeline's last step; collective. It also writes the trace. A warning that several ranks
/// give appears once.
Report make_report(Mover& mover, const Journal& journal, const std::string& device,
                   int64_t bytes_placed);

/// "slowest: rank 2 on node7, in phase 'read' (4.210 s)".
std::string slowest_text(const Report& report);

}  // namespace tpload
