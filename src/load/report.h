#pragma once

#include <tpload/report.h>

#include "job/job.h"

namespace tpload {

/// Collective. A warning that several ranks give appears once.
Report gather_report(Job& job, const RankReport& own, const std::string& transport,
                     const std::vector<std::string>& own_warnings, const Timeline& timeline = {});

}  // namespace tpload
