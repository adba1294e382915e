#include "pipeline/live/inventory.h"

#include <unordered_map>

#include "core/errors.h"
#include "core/grid.h"
#include "core/lists.h"
#include "core/wire.h"

namespace tpload {
namespace {

struct SharedHolding {
  Holding holding;
  std::vector<int> ranks;

  auto fields() { return std::tie(holding, ranks); }
};

std::string merge_replicas(const std::vector<std::string>& by_rank) {
  std::vector<SharedHolding> all;
  std::unordered_map<std::string, std::size_t> known;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    for (Holding& holding : from_wire<std::vector<Holding>>(by_rank[rank])) {
      const auto [found, is_new] = known.try_emplace(to_wire(holding), all.size());
      if (is_new) all.push_back({std::move(holding)});
      all[found->second].ranks.push_back(rank);
    }
  }
  return to_wire(all);
}

struct RanksProvenance {
  bool holds_any = false;
  Provenance provenance;

  auto fields() { return std::tie(holds_any, provenance); }
};

/// The holders' word comes first. A target's config only stands in for one that they lack.
std::string merge_provenances(const std::vector<std::string>& by_rank) {
  auto all = transformed(by_rank, from_wire<RanksProvenance>);
  std::ranges::stable_sort(all, std::greater(), &RanksProvenance::holds_any);
  Provenance merged = all.front().provenance;
  for (const auto& [holds_any, each] : all) {
    if (holds_any && (each.layout != merged.layout || each.was_loaded != merged.was_loaded)) {
      throw refusal("the ranks' sources are of different kinds or layouts; pass the same on every ",
                    "rank that has one");
    }
    if (merged.config.empty())
      std::tie(merged.config_name, merged.config) = std::tie(each.config_name, each.config);
    if (merged.architecture.empty()) merged.architecture = each.architecture;
  }
  return to_wire(merged);
}

/// Boxes of different holdings may overlap in any way. Their holders then take turns.
std::vector<Piece> without_overlaps(const std::vector<Piece>& pieces) {
  Grid grid;
  for (const Piece& piece : pieces) grid.add_edges(piece.view.box);
  std::map<Dims, std::vector<Piece>> rivals_by_origin;
  for (const Piece& piece : pieces) {
    for (const Box& cell : grid.cells_of(piece.view.box))
      rivals_by_origin[cell.origin].push_back({piece.file, piece.view.narrowed(cell)});
  }
  std::vector<Piece> chosen;
  chosen.reserve(rivals_by_origin.size());
  for (const auto& [origin, rivals] : rivals_by_origin)
    chosen.push_back(rivals[chosen.size() % rivals.size()]);
  return chosen;
}

class CatalogOfHoldings {
 public:
  explicit CatalogOfHoldings(const Job& job) : job_(job) {}

  /// Gives its offset, which no other holding shares, whatever their files.
  int64_t add(const SharedHolding& shared) {
    const auto& [holding, ranks] = shared;
    const int64_t offset = end_;
    end_ += round_up(holding.view.span(), MemoryFile::kGap) + MemoryFile::kGap;
    const auto [file, is_new] = file_of_.try_emplace(ranks, static_cast<int>(holders.size()));
    if (is_new) holders.push_back(ranks);
    for (const std::string& name : holding.names) {
      StoredTensor& tensor = tensor_named(name, shared);
      for (const auto& [box, at] : holding.portions) {
        View view = holding.view.narrowed({at, box.shape}).moved_to(box.origin);
        view.offset += offset;
        tensor.pieces.push_back({file->second, view});
      }
    }
    return offset;
  }

  Catalog finish() {
    for (StoredTensor& tensor : tensors_) tensor.pieces = without_overlaps(tensor.pieces);
    Catalog catalog{.folder = "the source", .shards = {std::move(tensors_)}};
    for (const std::vector<int>& ranks : holders)
      catalog.files.push_back({"the source on " + job_.describe(ranks), end_});
    return catalog;
  }

  std::vector<std::vector<int>> holders;

 private:
  StoredTensor& tensor_named(const std::string& name, const SharedHolding& shared) {
    const auto& [holding, ranks] = shared;
    const auto [known, is_new] = first_.try_emplace(name, tensors_.size(), ranks.front());
    const auto [index, first_rank] = known->second;
    if (is_new) tensors_.push_back({name, holding.view.dtype, holding.whole_shape});
    StoredTensor& tensor = tensors_[index];
    if (tensor.dtype == holding.view.dtype && tensor.shape == holding.whole_shape) return tensor;
    throw refusal("the source's ", in_quotes(name), " is ", tensor.dtype, ' ', tensor.shape, " on ",
                  job_.describe(first_rank), ", and ", holding.view.dtype, ' ', holding.whole_shape,
                  " on ", job_.describe(ranks),
                  "; pass slices as DTensors, or as load returned them");
  }

  const Job& job_;
  std::vector<StoredTensor> tensors_;
  std::unordered_map<std::string, std::pair<std::size_t, int>> first_;  ///< Its index, and a rank.
  std::map<std::vector<int>, int> file_of_;
  int64_t end_ = 0;
};

ModelConfig config_of(const Provenance& provenance) {
  if (provenance.config.empty()) return {};
  ModelConfig config(provenance.config_name, provenance.config);
  for (std::size_t i = 0; i < provenance.quantizer_files.size(); i += 2)
    config.quantizer_files[provenance.quantizer_files[i]] = provenance.quantizer_files.at(i + 1);
  return config;
}

}  // namespace

Inventory::Inventory(Job& job, const Offer& own, const std::string& layout,
                     const LayoutChoice& choose) {
  const auto all =
      from_wire<std::vector<SharedHolding>>(job.reduce(to_wire(own.holdings), merge_replicas));
  if (all.empty()) throw refusal("no rank holds anything; pass a source on at least one");
  const auto provenance = from_wire<Provenance>(job.reduce(
      to_wire(RanksProvenance{!own.holdings.empty(), own.provenance}), merge_provenances));
  CatalogOfHoldings listed(job);
  std::unordered_map<std::string_view, int64_t> own_offset_of;
  for (const SharedHolding& shared : all) {
    const int64_t offset = listed.add(shared);
    if (std::ranges::binary_search(shared.ranks, job.rank()))
      own_offset_of[shared.holding.names.front()] = offset;
  }
  for (const Holding& holding : own.holdings)
    own_offsets.push_back(own_offset_of.at(holding.names.front()));

  Catalog catalog = listed.finish();
  holders = std::move(listed.holders);
  const bool has_no_rules = provenance.architecture == "none";
  catalog.format = provenance.was_loaded ? "loaded" : "memory";
  catalog.layout = provenance.layout;
  catalog.dtype = provenance.dtype;
  if (!has_no_rules) catalog.architecture = provenance.architecture;
  checkpoint = std::make_shared<Checkpoint>(open_live(
      std::move(catalog), config_of(provenance), {has_no_rules ? "none" : "", layout}, choose));
}

std::shared_ptr<MemoryFile> Inventory::own_file(const Offer& own) const {
  std::vector<MemoryFile::Stretch> stretches;
  stretches.reserve(own.holdings.size());
  for (std::size_t i = 0; i < own.holdings.size(); ++i) {
    const View& view = own.holdings[i].view;
    stretches.push_back({{own_offsets[i], own_offsets[i] + (view.bytes() > 0 ? view.span() : 0)},
                         own.storages[i].data,
                         own.storages[i].gpu});
  }
  return std::make_shared<MemoryFile>(std::move(stretches));
}

}  // namespace tpload
