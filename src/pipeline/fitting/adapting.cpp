#include "pipeline/fitting/adapting.h"

#include <set>
#include <unordered_map>

#include "core/errors.h"
#include "job/gather.h"
#include "model/names.h"
#include "pipeline/fitting/stored_names.h"

namespace tpload {
namespace {

bool is_dump_of_memory(const Checkpoint& checkpoint) {
  if (checkpoint.model && checkpoint.layout != "hf") return true;
  return checkpoint.format.starts_with("dcp") || checkpoint.format == "memory" ||
         (checkpoint.format == "torch" &&
          !name_of(checkpoint.files.at(0).path).starts_with("pytorch_model"));
}

Listing listing_of(const Checkpoint& checkpoint) {
  Listing listing{checkpoint.tensors, {}, is_dump_of_memory(checkpoint)};
  listing.other_names.reserve(checkpoint.tensors.size());
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    std::vector<std::string>& names = listing.other_names.emplace_back();
    const auto add = [&](const std::string& name) {
      if (name != tensor.name) names.push_back(name);
    };
    add(without_wrappers(tensor.name));
    if (checkpoint.model && tensor.rule >= 0 && checkpoint.layout == "hf")
      add(checkpoint.model->tensors[tensor.rule].name);
  }
  return listing;
}

std::string united_assemblies(const std::vector<std::string>& by_rank) {
  std::vector<Assembly> all;
  std::unordered_map<std::string, std::uint64_t> hashes;
  for (const std::string& bytes : by_rank) {
    for (Assembly& assembly : from_wire<std::vector<Assembly>>(bytes)) {
      const std::uint64_t hash = hash_bytes(to_wire(assembly));
      const auto [known, is_new] = hashes.try_emplace(assembly.name, hash);
      // Where they differ, `assemble` refuses the second.
      if (is_new || known->second != hash) all.push_back(std::move(assembly));
    }
  }
  return to_wire(all);
}

std::vector<Assembly> assemblies_of_job(Job& job, std::vector<Assembly> own) {
  if (job.size() == 1) return own;
  std::string bytes = to_wire(own);
  const std::vector<std::uint64_t> hashes = gather_items(job, std::vector{hash_bytes(bytes)});
  if (std::ranges::count(hashes, hashes.front()) == job.size()) return own;
  return from_wire<std::vector<Assembly>>(job.reduce(std::move(bytes), united_assemblies));
}

int optional_module_of(const Checkpoint& checkpoint, std::size_t tensor) {
  const int rule = checkpoint.tensors[tensor].rule;
  if (!checkpoint.model || rule < 0) return -1;
  return checkpoint.model->optional_module_of(checkpoint.model->tensors[rule]);
}

/// Collective.
std::set<int> optional_modules_in_use(Job& job, const Checkpoint& checkpoint,
                                      const Recipient& recipient,
                                      const std::vector<Assembly>& assemblies) {
  std::set<int> own;
  const StoredNames names(checkpoint, recipient.base_prefix);
  for (const Slot& slot : recipient.slots) {
    if (const auto tensor = names.find(slot.name))
      own.insert(optional_module_of(checkpoint, *tensor));
  }
  for (const Assembly& assembly : assemblies) {
    for (const Excerpt& excerpt : assembly.excerpts) {
      if (excerpt.source < checkpoint.tensors.size())
        own.insert(optional_module_of(checkpoint, excerpt.source));
    }
  }
  const std::vector<int> all = gather_items(job, std::vector(own.begin(), own.end()));
  return {all.begin(), all.end()};
}

/// They are then neither unexpected nor given room by a device map.
void skip_unused_modules(Job& job, Checkpoint& checkpoint, const Recipient& recipient,
                         std::vector<Assembly>& assemblies) {
  std::vector<int> modules(checkpoint.tensors.size());
  for (std::size_t i = 0; i < modules.size(); ++i) modules[i] = optional_module_of(checkpoint, i);
  if (std::ranges::all_of(modules, [](int module) { return module < 0; })) return;
  const std::set<int> in_use = optional_modules_in_use(job, checkpoint, recipient, assemblies);
  std::vector<LogicalTensor> kept;
  std::vector<std::size_t> moved_to(modules.size());
  for (std::size_t i = 0; i < modules.size(); ++i) {
    moved_to[i] = kept.size();
    if (modules[i] < 0 || in_use.contains(modules[i])) {
      kept.push_back(std::move(checkpoint.tensors[i]));
    } else {
      checkpoint.skipped.push_back(checkpoint.tensors[i].name);
    }
  }
  checkpoint.tensors = std::move(kept);
  for (Assembly& assembly : assemblies) {
    for (Excerpt& excerpt : assembly.excerpts) {
      if (excerpt.source < moved_to.size()) excerpt.source = moved_to[excerpt.source];
    }
  }
}

}  // namespace

std::optional<Disassembly> adapt(Job& job, Checkpoint& checkpoint, Recipient& recipient) {
  Adaptation adaptation;
  if (recipient.adapt) {
    adaptation = recipient.adapt(listing_of(checkpoint));
    recipient.slots = std::move(adaptation.slots);
  }
  std::vector<Assembly> assemblies = assemblies_of_job(job, std::move(adaptation.assemblies));
  skip_unused_modules(job, checkpoint, recipient, assemblies);
  return assemble(checkpoint, std::move(assemblies));
}

}  // namespace tpload
