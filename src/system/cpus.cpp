#include "system/cpus.h"

#include <sched.h>

#include <algorithm>
#include <fstream>

#include "core/text.h"

namespace tpload {
namespace {

/// Reading on the far socket costs less than reading with fewer threads than this.
constexpr std::size_t kEnoughNearCpus = 4;

/// From a file of sysfs that holds a list such as "0-15,32-47"; empty if there is none.
Cpus cpus_listed_in(const std::string& path) {
  std::string list;
  std::ifstream(path) >> list;
  Cpus cpus;
  for (const std::string& run : split_text(list, ',')) {
    const std::size_t dash = run.find('-');
    const auto first = parse_integer(run.substr(0, dash));
    const auto last = dash == std::string::npos ? first : parse_integer(run.substr(dash + 1));
    if (!first || !last) return {};
    for (auto cpu = *first; cpu <= *last && cpu < CPU_SETSIZE; ++cpu)
      cpus.push_back(static_cast<int>(cpu));
  }
  return cpus;
}

bool run_on(const Cpus& cpus) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  return sched_setaffinity(0, sizeof mask, &mask) == 0;
}

}  // namespace

Cpus allowed_cpus() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) != 0) return {};
  Cpus cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

Cpus cpus_near(const std::string& pci_bus_id, const Cpus& allowed) {
  const Cpus local = cpus_listed_in(cat("/sys/bus/pci/devices/", pci_bus_id, "/local_cpulist"));
  Cpus near;
  std::set_intersection(allowed.begin(), allowed.end(), local.begin(), local.end(),
                        std::back_inserter(near));
  const bool enough = near.size() >= kEnoughNearCpus || 2 * near.size() >= allowed.size();
  return enough ? near : allowed;
}

bool is_one_core_of_several(const Cpus& allowed) {
  if (allowed.empty()) return false;
  const std::string folder = "/sys/devices/system/cpu/";
  Cpus core = cpus_listed_in(cat(folder, "cpu", allowed.front(), "/topology/thread_siblings_list"));
  if (core.empty()) core = {allowed.front()};
  return std::includes(core.begin(), core.end(), allowed.begin(), allowed.end()) &&
         cpus_listed_in(folder + "online").size() > allowed.size();
}

// A refusal only costs speed.
ScopedAffinity::ScopedAffinity(const Cpus& cpus) : before_(allowed_cpus()) {
  if (cpus.empty() || before_.empty() || cpus == before_ || !run_on(cpus)) before_.clear();
}

ScopedAffinity::~ScopedAffinity() {
  if (!before_.empty()) run_on(before_);
}

}  // namespace tpload
