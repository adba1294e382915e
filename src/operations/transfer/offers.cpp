#include "operations/transfer/offers.h"

#include <unordered_map>

#include "checkpoint/model_config.h"
#include "core/errors.h"
#include "core/wire.h"

namespace tpload {
namespace {

Holding holding_of(const Slot& slot) {
  Holding holding{.whole_shape = slot.region ? slot.region->whole_shape : slot.shape,
                  .view = slot.memory().view,
                  .is_plain = !slot.region};
  if (holding.view.bytes() == 0) return holding;
  holding.portions = slot.region
                         ? portions_of(*slot.region)
                         : std::vector<HeldPortion>{{holding.view.box, holding.view.box.origin}};
  return holding;
}

/// The load knows which part of the whole each of its tensors is.
class LoadedSlices {
 public:
  explicit LoadedSlices(const Origin& origin) : origin_(origin) {
    for (const std::size_t index : origin.held) {
      const LogicalTensor& tensor = origin.checkpoint.tensors[index];
      index_of_[tensor.name] = index;
      for (const auto& tie : tensor.ties) index_of_[tie.name] = index;
    }
  }

  Holding holding_of(const Slot& slot) const {
    const Placement& placement = origin_.placement;
    const auto found = index_of_.find(slot.name);
    if (found == index_of_.end() || slot.shape != placement.shape(origin_.rank, found->second)) {
      throw refusal("the source's ", in_quotes(slot.name), " is not as load returned it; only ",
                    "values may change");
    }
    const std::size_t index = found->second;
    return {.whole_shape = origin_.checkpoint.tensors[index].shape,
            .portions = portions_of(*placement.tensors[index].slicing,
                                    placement.mesh.tp_index_of(origin_.rank)),
            .view = slot.memory().view};
  }

 private:
  const Origin& origin_;
  std::unordered_map<std::string_view, std::size_t> index_of_;
};

Provenance provenance_of(const Origin& origin) {
  const Checkpoint& checkpoint = origin.checkpoint;
  Provenance provenance{
      .config_name = config_file_name(checkpoint.config),
      .architecture = checkpoint.model ? checkpoint.model->architecture.users_text : "none",
      .was_loaded = true,
      .layout = checkpoint.layout,
      .dtype = origin.placement.model_dtype};
  if (!provenance.config_name.empty()) provenance.config = checkpoint.config.text();
  for (const auto& [name, text] : checkpoint.config.quantizer_files)
    provenance.quantizer_files.insert(provenance.quantizer_files.end(), {name, text});
  return provenance;
}

/// The other ranks may not have the file.
std::string architecture_text(const std::string& model) {
  LocalStorage storage;
  const auto architecture = choose_architecture(storage, {}, model);
  return architecture ? architecture->users_text : "none";
}

}  // namespace

Offer make_offer(const Party& party, const std::string& model) {
  Offer offer{.owner = party.owner};
  std::optional<LoadedSlices> loaded;
  if (party.origin) {
    loaded.emplace(*party.origin);
    offer.provenance = provenance_of(*party.origin);
  }
  if (offer.provenance.config.empty() && !party.config.empty()) {
    offer.provenance.config_name = "config.json";
    offer.provenance.config = party.config;
  }
  if (!model.empty()) offer.provenance.architecture = architecture_text(model);

  std::unordered_map<std::string, std::size_t> by_memory;
  for (const Slot& slot : party.source) {
    if (!slot.storage)
      throw refusal("the source's ", in_quotes(slot.name),
                    " is on the meta device; give it values");
    Holding holding = loaded ? loaded->holding_of(slot) : holding_of(slot);
    // Empty tensors have no address to tell them apart by.
    const std::string memory = to_wire(reinterpret_cast<std::uintptr_t>(slot.storage->data),
                                       holding, holding.view.bytes() > 0 ? "" : slot.name);
    const auto [known, is_new] = by_memory.try_emplace(memory, offer.holdings.size());
    if (is_new) {
      offer.holdings.push_back(std::move(holding));
      offer.storages.push_back(*slot.storage);
    }
    offer.holdings[known->second].names.push_back(slot.name);
  }
  return offer;
}

}  // namespace tpload
