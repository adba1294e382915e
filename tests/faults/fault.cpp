#include "fault.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

namespace tpload::faults {
namespace {

constexpr unsigned kPauseSeconds = 3;

std::atomic<bool> is_armed = true;
std::atomic<long> calls_at_point = 0;
std::atomic<bool> has_struck = false;
std::atomic<bool> has_paused = false;

template <class... Values>
void log_line(const char* format, Values... values) {
  const char* path = std::getenv("FAULT_LOG");
  if (path == nullptr) return;
  const int log = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  dprintf(log, format, values...);
  close(log);
}

[[gnu::constructor]] void log_start() { log_line("start %d\n", getpid()); }

void truncate_weights() {
  for (const auto& entry : std::filesystem::directory_iterator(setting("FAULT_SOURCE"))) {
    if (entry.path().extension() == ".safetensors") std::filesystem::resize_file(entry, 1024);
  }
}

void fire(const char* file) {
  const std::chrono::duration<double> time = std::chrono::steady_clock::now().time_since_epoch();
  log_line("fired %f %s\n", time.count(), file);
  has_struck = true;
  if (has_effect("truncate")) truncate_weights();
  if (has_effect("term")) kill(getpid(), SIGTERM);
  if (has_effect("int")) kill(getpid(), SIGINT);
  if (has_effect("kill")) raise(SIGKILL);
  if (has_effect("stop")) raise(SIGSTOP);
  if (has_effect("cancel")) kill(getppid(), SIGTERM);
  while (has_effect("hang")) pause();
}

}  // namespace

std::string_view setting(const char* name) {
  const char* text = std::getenv(name);
  return text == nullptr ? "" : text;
}

bool has_effect(std::string_view effect) {
  return setting("FAULT_EFFECT").find(effect) != std::string_view::npos;
}

bool is_under(std::string_view effect) { return is_armed && has_struck && has_effect(effect); }

bool strikes(std::string_view point, const char* file) {
  if (!is_armed) return false;
  if (!setting("FAULT_CENSUS").empty())
    log_line("call %.*s\n", static_cast<int>(point.size()), point.data());
  if (point != setting("FAULT_POINT")) return false;
  const long since = calls_at_point++ - std::atol(setting("FAULT_NUMBER").data());
  if (since < 0) return false;
  if (since == 0) fire(file);
  if (has_effect("pause") && !has_paused) {
    sleep(kPauseSeconds);
    has_paused = true;
  }
  if (has_effect("slow")) usleep(2000);
  return has_effect("error") || (has_effect("transient") && since < 2) ||
         (has_effect("once") && since == 0);
}

void fault_arm() {
  calls_at_point = 0;
  has_struck = has_paused = false;
  log_start();
  is_armed = true;
}

void fault_disarm() { is_armed = false; }

bool fault_strikes(const char* point) { return strikes(point); }

}  // namespace tpload::faults
