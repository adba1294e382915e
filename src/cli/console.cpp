#include "cli/console.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <iostream>

#include "core/byte_size.h"
#include "core/errors.h"
#include "job/launcher.h"

namespace tpload {
namespace {

/// The watchdog's thread may print too.
std::atomic<std::size_t> drawn_width = 0;

/// mpirun stands between us and the terminal, and is rank 0's parent if it runs on this host. Empty
/// if this descriptor of its is no terminal.
std::string terminal_of_mpirun(int descriptor) {
  if (detect_launcher().kind != Launcher::Kind::mpirun) return "";
  std::error_code hidden;
  const std::string target =
      std::filesystem::read_symlink(cat("/proc/", getppid(), "/fd/", descriptor), hidden);
  return target.starts_with("/dev/pts/") || target.starts_with("/dev/tty") ? target : "";
}

/// mpirun keeps no order between the two streams, so on one terminal they are best the same.
void print_notice(const std::string& text) {
  static const std::string terminal = terminal_of_mpirun(STDERR_FILENO);
  static const bool is_shared = !terminal.empty() && terminal == terminal_of_mpirun(STDOUT_FILENO);
  (is_shared ? std::cout : std::cerr) << text << std::flush;
}

void print_line(std::string_view kind, const std::string& message) {
  clear_progress();
  // One write, so that a launcher does not mix it with another rank's output.
  print_notice(cat("tpload: ", kind, ": ", message, '\n'));
}

}  // namespace

std::string format_table(const Table& rows) {
  std::vector<std::size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      line += row[column] + std::string(widths[column] - row[column].size() + 2, ' ');
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

void print_result(const std::string& text) {
  if (!(std::cout << text << std::flush)) throw failure("cannot write to standard output");
}

std::string first_of_errors(const std::string& first, std::size_t count) {
  return count > 1 ? cat(first, " (and ", count - 1, " more)") : first;
}

bool wants_progress_bar(ShowProgress choice) {
  if (choice != ShowProgress::automatic) return choice == ShowProgress::always;
  if (detect_launcher().kind != Launcher::Kind::mpirun) return isatty(STDERR_FILENO) != 0;
  return !terminal_of_mpirun(STDERR_FILENO).empty();
}

void draw_progress(const Progress& progress) {
  constexpr int64_t kCells = 30;
  if (progress.bytes_total == 0) return;
  const int64_t percent = progress.bytes_done * 100 / progress.bytes_total;
  const int64_t filled = percent * kCells / 100;
  std::string line =
      cat(progress.phase, " [", std::string(filled, '#'), std::string(kCells - filled, '.'), "] ",
          percent, "%  ", format_byte_size(progress.bytes_done), " of ",
          format_byte_size(progress.bytes_total));
  drawn_width = std::max(drawn_width.load(), line.size());
  line.resize(drawn_width, ' ');
  print_notice('\r' + line);
}

void clear_progress() {
  if (drawn_width > 0) print_notice(cat('\r', std::string(drawn_width, ' '), '\r'));
  drawn_width = 0;
}

void print_warning(const std::string& message) { print_line("warning", message); }
void print_error(const std::string& message) { print_line("error", message); }

}  // namespace tpload
