#pragma once

#include <tpload/report.h>

#include "job/job.h"

namespace tpload {

/// Collective. A warning that several ranks give appears once.
Report gather_report(Job& job, const RankReport& own, const std::string& transport,
                     const std::vector<std::string>& own_warnings, const Timeline& timeline);

/// "slowest: rank 2 on node7, in phase 'read' (4.210 s)".
std::string slowest_text(const Report& report);

}  // namespace tpload
