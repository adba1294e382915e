#pragma once

#include <tpload/options.h>

#include <string>
#include <vector>

#include "cli/command.h"

// What the command prints. Results go to standard output; warnings, errors and a progress bar that
// makes way for them go to standard error.

namespace tpload {

using Table = std::vector<std::vector<std::string>>;

/// Left-aligned columns, one line for each row.
std::string format_table(const Table& rows);

/// Throws if the text cannot be written.
void print_result(const std::string& text);

/// "first (and 2 more)".
std::string first_of_errors(const std::string& first, std::size_t count);

bool wants_progress_bar(ShowProgress choice);

void draw_progress(const Progress& progress);
void clear_progress();

void print_warning(const std::string& message);
void print_error(const std::string& message);

}  // namespace tpload
