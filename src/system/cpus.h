#pragma once

#include <string>
#include <vector>

namespace tpload {

/// The kernel's numbers, in order.
using Cpus = std::vector<int>;

/// Those that the calling thread may run on; empty if the kernel does not say.
Cpus allowed_cpus();

/// The part of `allowed` that lies on a PCI device's NUMA node. All of it if the node is unknown,
/// or has too few of them to be worth it.
Cpus cpus_near(const std::string& pci_bus_id, const Cpus& allowed);

/// Whether `allowed` is a single core, with any sibling threads, of a machine that has more.
bool is_one_core_of_several(const Cpus& allowed);

/// Keeps the calling thread on `cpus` while it lives. Pages that the thread touches first lie on
/// their NUMA node, and threads that it starts stay on them.
class ScopedAffinity {
 public:
  explicit ScopedAffinity(const Cpus& cpus);
  ~ScopedAffinity();
  ScopedAffinity(const ScopedAffinity&) = delete;
  ScopedAffinity& operator=(const ScopedAffinity&) = delete;

 private:
  Cpus before_;  ///< Empty if nothing was changed.
};

}  // namespace tpload
