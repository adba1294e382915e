#include "formats/megatron/megatron_numbering.h"

#include "core/errors.h"
#include "formats/series.h"

namespace tpload {
namespace {

struct NumberedName {
  std::string before;
  int64_t number = 0;
  std::string after;
};

/// Cuts a name around the number that follows `module`.
std::optional<NumberedName> cut_after(std::string_view module, const std::string& name) {
  const std::size_t at = name.find(module);
  if (at == std::string::npos) return std::nullopt;
  const std::size_t begin = at + module.size();
  const std::size_t end = std::min(name.find('.', begin), name.size());
  const auto number = match_numbers("#", std::string_view(name).substr(begin, end - begin));
  if (!number) return std::nullopt;
  return NumberedName{name.substr(0, begin), number->front(), name.substr(end)};
}

/// Transformer Engine's grouped experts have the number last, as in "experts.linear_fc1.weight3".
std::optional<NumberedName> cut_expert(const std::string& name) {
  if (auto plain = cut_after(".experts.local_experts.", name)) return plain;
  const std::size_t at = name.find(".experts.linear_fc");
  const std::size_t digits = name.find_last_not_of("0123456789") + 1;
  const auto number = match_numbers("#", std::string_view(name).substr(digits));
  if (at == std::string::npos || !number) return std::nullopt;
  const std::size_t layer = at + std::string_view(".experts").size();
  return NumberedName{name.substr(0, layer) + ".local_experts.", number->front(),
                      name.substr(layer, digits - layer)};
}

}  // namespace

void LayerNumbering::renumber(std::vector<StoredTensor>& stage) {
  std::map<std::string, Range> held;
  for (const StoredTensor& tensor : stage) {
    if (const auto name = cut_after(".layers.", tensor.name)) {
      Range& range = held.try_emplace(name->before, Range{name->number, 0}).first->second;
      range = {std::min(range.begin, name->number), std::max(range.end, name->number + 1)};
    }
  }
  for (const auto& [module, range] : held) {
    // Some converters write the numbers of the whole model already.
    if (range.begin != 0 && range.begin != layers_[module]) {
      throw failure("its first layer is ", in_quotes(cat(module, range.begin)), ", where ",
                    layers_[module], " lie before it; the files come from different checkpoints");
    }
  }
  for (StoredTensor& tensor : stage) {
    if (const auto name = cut_after(".layers.", tensor.name)) {
      const int64_t shift = layers_[name->before] - held[name->before].begin;
      tensor.name = cat(name->before, name->number + shift, name->after);
    }
  }
  for (const auto& [module, range] : held) layers_[module] += range.size();
}

void renumber_experts(std::vector<StoredTensor>& held, int64_t expert_rank, int64_t expert_ranks) {
  int64_t experts = 0;
  for (const StoredTensor& tensor : held) {
    if (const auto name = cut_expert(tensor.name)) experts = std::max(experts, name->number + 1);
  }
  std::vector<StoredTensor> kept;
  for (StoredTensor& tensor : held) {
    if (const auto name = cut_expert(tensor.name)) {
      tensor.name = cat(name->before, expert_rank * experts + name->number, name->after);
    } else if (expert_ranks > 1 && tensor.name.find(".experts.") != std::string::npos) {
      throw failure("tensor ", in_quotes(tensor.name), " packs several experts in a way that ",
                    "tpload does not read; save the checkpoint with --ckpt-format torch_dist");
    } else if (expert_rank > 0) {
      continue;
    }
    kept.push_back(std::move(tensor));
  }
  held = std::move(kept);
}

}  // namespace tpload
