#pragma once

#include <tpload/options.h>

#include <string>

#include "cli/command.h"

// Standard error: warnings, errors, and a progress bar that makes way for them.

namespace tpload {

bool wants_progress_bar(ShowProgress choice);

void draw_progress(const Progress& progress);
void clear_progress();

void print_warning(const std::string& message);
void print_error(const std::string& message);

}  // namespace tpload
