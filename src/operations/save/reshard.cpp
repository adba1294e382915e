#include "operations/save/reshard.h"

#include "checkpoint/model_config.h"
#include "core/errors.h"
#include "core/json.h"
#include "formats/read_back.h"
#include "formats/series.h"
#include "operations/save/band_writer.h"
#include "operations/save/saved_index.h"
#include "operations/save/side_files.h"
#include "pipeline/agreement.h"
#include "pipeline/opened.h"
#include "pipeline/settings.h"
#include "store/local/open_file_limit.h"

namespace tpload {
namespace {

/// More files than this, or than the process may open, take several passes.
constexpr std::size_t kMostOpenOutputs = 256;

std::string layout_of(ReshardTarget::Format format) {
  return std::array{"", "hf", "meta"}[static_cast<std::size_t>(format)];
}

/// Such as `scale` for `weight_scale_inv`: the model's publisher chose them, and engines need them.
bool differs_only_in_leaves(const LayoutSpec& layout) {
  return !layout.leaves.empty() && layout.entries.empty() && layout.vocabulary_multiple == 1;
}

/// Whether transformers finds the tensors under their stored names, which may lack the base prefix.
bool has_hugging_face_names(const Checkpoint& stored) {
  const auto module_of = [](const std::string& name) { return name.substr(0, name.rfind('.')); };
  return stored.model &&
         (stored.layout == "hf" ||
          differs_only_in_leaves(stored.model->architecture.layouts.at(stored.layout))) &&
         std::ranges::all_of(stored.tensors, [&](const LogicalTensor& tensor) {
           return tensor.rule < 0 || module_of(stored.model->tensors[tensor.rule].name)
                                         .ends_with(module_of(tensor.name));
         });
}

/// Empty where the options' own layout will do.
std::optional<std::string> implied_layout(const Checkpoint& stored, ReshardTarget::Format format) {
  const bool to_hf = format == ReshardTarget::Format::hf && !has_hugging_face_names(stored);
  const bool to_meta = format == ReshardTarget::Format::meta && stored.model;
  return to_hf || to_meta ? std::optional(layout_of(format)) : std::nullopt;
}

void require_fitting_options(const Options& options, ReshardTarget::Format format) {
  const std::string layout = layout_of(format);
  if (layout.empty()) return;
  const auto refuse_if = [&](bool is_given, std::string_view option) {
    if (!is_given) return;
    throw refusal("--to ", layout, " has no place for ", option, "; drop it, or use --to ranks");
  };
  refuse_if(options.layout != "native" && options.layout != layout,
            "--layout " + printable(options.layout));
  refuse_if(format == ReshardTarget::Format::hf && options.tp.value_or(1) != 1, "--tp");
  refuse_if(options.pp.value_or(1) != 1, "--pp");
  refuse_if(options.dp != 1, "--dp");
  refuse_if(options.expert_parallel, "--expert-parallel");
  refuse_if(asks_for_map(options), "a device map");
}

/// The head, if it is the very bytes of the embedding: that is how a tie looks in Meta's format.
std::optional<std::size_t> head_in_embedding(const Checkpoint& checkpoint) {
  const auto& tensors = checkpoint.tensors;
  const auto head = std::ranges::find(tensors, "lm_head.weight", &LogicalTensor::name);
  const auto embedding =
      std::ranges::find(tensors, "model.embed_tokens.weight", &LogicalTensor::name);
  if (head == tensors.end() || embedding == tensors.end() ||
      to_wire(head->pieces) != to_wire(embedding->pieces)) {
    return std::nullopt;
  }
  return head - tensors.begin();
}

/// Every stage of a device map gets files of its own, as it would get ranks in a job.
Placement place_for_files(const Checkpoint& checkpoint, Storage& storage, const Options& options) {
  PlaceRequest request = place_request(storage, options);
  request.mesh.pp = options.pp.value_or(request.map.stages_named());
  return place(checkpoint, request, std::nullopt, [&](const Mesh&) -> Budgets {
    throw refusal("--device-map ", printable(options.device_map), " needs --max-memory here, ",
                  "since the devices that will load the result are unknown");
  });
}

class Resharder {
 public:
  Resharder(Opened& opened, Placement placement, const ReshardTarget& target, OutputFolder& folder)
      : job_(opened.mover.job()),
        storage_(opened.storage),
        checkpoint_(opened.checkpoint),
        mover_(opened.mover),
        journal_(opened.journal),
        target_(target),
        folder_(folder),
        placement_(std::move(placement)) {
    std::ranges::copy(placement_.warnings, std::back_inserter(journal_.warnings));
    require_same_inputs(job_, checkpoint_, placement_);
    switch (target.format) {
      case ReshardTarget::Format::ranks:
        plan_ranks();
        break;
      case ReshardTarget::Format::hf:
        plan_hugging_face();
        break;
      case ReshardTarget::Format::meta:
        plan_meta();
        break;
    }
  }

  Resharded run() {
    folder_.require_apart_from(checkpoint_);
    const bool is_saved_folder = target_.format == ReshardTarget::Format::ranks;
    // Damage must not come out with fresh digests. Only a cast makes that check a pass of its own.
    const bool checks = !checkpoint_.recorded_digests.empty();
    const bool checks_while_writing = checks && !casts();
    if (!checks) require_whole_files(job_, checkpoint_);
    if (checks && !checks_while_writing) check_source_alone();
    std::optional<TensorDigests> digests;
    if (is_saved_folder || checks_while_writing) digests.emplace(checkpoint_);

    // The progress bar counts all that was read.
    job_.enter("reshard", checkpoint_.bytes() * (mover_.bytes_read() > 0 ? 2 : 1));
    folder_.begin(checkpoint_);
    const std::vector<Manifest::RankFile> records = write_own_files(digests ? &*digests : nullptr);
    if (checks_while_writing) require_whole(*digests);
    std::ranges::move(is_saved_folder ? write_saved_index(job_, checkpoint_, placement_, records,
                                                          *digests, folder_)
                                      : write_side_files(job_, checkpoint_, texts_, folder_),
                      std::back_inserter(journal_.warnings));
    folder_.finish();
    return {placement_.mesh, std::ssize(checkpoint_.tensors), std::ssize(files_), bytes_in(files_),
            make_report(mover_, journal_, "cpu", bytes_in(own_files()))};
  }

 private:
  void plan_ranks() {
    for (int rank = 0; rank < placement_.mesh.size(); ++rank)
      std::ranges::move(plan_saved_files(placement_, rank), std::back_inserter(files_));
  }

  void plan_meta() {
    texts_.push_back({"params.json", meta_params(storage_, checkpoint_, journal_.warnings)});
    if (config_file_name(checkpoint_.config) == "config.json")
      texts_.push_back({"config.json", portable_config(checkpoint_.config)});
    for (int rank = 0; rank < placement_.mesh.tp; ++rank) {
      files_.push_back(plan_parts(placement_, rank, INT64_MAX).front());
      files_.back().name = cat("consolidated.", zero_padded(rank, 2), ".pth");
    }
  }

  void plan_hugging_face() {
    const auto head = head_in_embedding(checkpoint_);
    const std::string config = hugging_face_config(storage_, checkpoint_, placement_.model_dtype,
                                                   head.has_value(), journal_.warnings);
    files_ = plan_parts(placement_, 0, target_.max_shard_bytes);
    if (head && !config.empty() && ModelConfig("", config).find("tie_word_embeddings") == true) {
      for (PlannedFile& file : files_) std::erase(file.tensors, *head);
      std::erase_if(files_, [](const PlannedFile& file) { return file.tensors.empty(); });
    }
    files_.front().name = "model.safetensors";
    if (files_.size() > 1) {
      constexpr const char* kIndex = "model.safetensors.index.json";
      const std::string index = name_and_index_shards();
      within(kIndex, [&] { read_back_weight_index(index); });
      texts_.push_back({kIndex, index});
    }
    if (!config.empty()) texts_.push_back({"config.json", config});
  }

  std::string name_and_index_shards() {
    Json weight_map = Json::object();
    for (std::size_t i = 0; i < files_.size(); ++i) {
      files_[i].name = cat("model-", zero_padded(i + 1, 5), "-of-",
                           zero_padded(std::ssize(files_), 5), ".safetensors");
      for (const std::size_t tensor : files_[i].tensors)
        append_member(weight_map, checkpoint_.tensors[tensor].name, files_[i].name);
    }
    return dump_json(
               {{"metadata", {{"total_size", bytes_in(files_)}}}, {"weight_map", weight_map}}) +
           '\n';
  }

  int64_t bytes_in(std::span<const PlannedFile> files) const {
    int64_t bytes = 0;
    for (const PlannedFile& file : files) {
      for (const std::size_t tensor : file.tensors)
        bytes +=
            checked_bytes(placement_.shape(file.rank, tensor), placement_.tensors[tensor].dtype);
    }
    return bytes;
  }

  bool casts() const {
    return !std::ranges::equal(checkpoint_.tensors, placement_.tensors, {}, &LogicalTensor::dtype,
                               &PlacedTensor::dtype);
  }

  std::span<const PlannedFile> own_files() const {
    const Range own = dealt(std::ssize(files_), job_.size(), job_.rank());
    return std::span(files_).subspan(own.begin, own.size());
  }

  std::vector<Manifest::RankFile> write_own_files(TensorDigests* digests) {
    const double began_at = now();
    std::vector<Manifest::RankFile> records;
    const std::size_t most_open = std::min(kMostOpenOutputs, descriptor_share());
    for (std::span<const PlannedFile> left = own_files(); !left.empty();) {
      const std::size_t count = std::min(left.size(), most_open);
      write_in_bands(mover_, checkpoint_, placement_, left.first(count), folder_, digests, records);
      left = left.subspan(count);
    }
    journal_.timeline.add("write", began_at);
    return records;
  }

  void check_source_alone() {
    job_.enter("verify", checkpoint_.bytes());
    TensorDigests digests(checkpoint_);
    BandStream stream(mover_, BandStream::Turns::dealt, "verifying");
    for (std::size_t i = 0; i < checkpoint_.tensors.size(); ++i) {
      const LogicalTensor& tensor = checkpoint_.tensors[i];
      stream.add({{&mover_, &tensor, tensor.dtype}}, Box::whole(tensor.shape),
                 [&digests, i](std::span<const Memory> bands) { digests.add(i, bands[0]); });
    }
    stream.finish();
    require_whole(digests);
  }

  void require_whole(const TensorDigests& digests) {
    const DigestCheck check = digests.check(job_);
    if (!check.warning.empty()) journal_.warnings.push_back(check.warning);
    if (check.mismatches.empty()) return;
    throw failure(describe(checkpoint_, check.mismatches.front()),
                  damage_advice(check.mismatches.size()));
  }

  Job& job_;
  Storage& storage_;
  const Checkpoint& checkpoint_;
  Mover& mover_;
  Journal& journal_;
  const ReshardTarget& target_;
  OutputFolder& folder_;
  Placement placement_;
  std::vector<PlannedFile> files_;
  std::vector<TextFile> texts_;  ///< The format's index and config, in the order to write them.
};

}  // namespace

Resharded reshard(Job& job, const std::string& path, const Options& options,
                  const ReshardTarget& target) {
  const double began_at = now();
  const std::string format = to_wire(target.format, target.max_shard_bytes);
  if (job.broadcast(format) != format)
    throw refusal("--to or --max-shard-size differs from rank 0's; give every rank the same");
  require_fitting_options(options, target.format);
  OutputFolder folder(job, target.folder, target.force);
  const auto layout = [&](const Checkpoint& stored) {
    return implied_layout(stored, target.format);
  };
  Opened opened(job, path, host_only(options),
                {.choose_layout = layout, .output_folder = target.folder});
  Resharded result =
      Resharder(opened, place_for_files(opened.checkpoint, opened.storage, options), target, folder)
          .run();
  result.report.seconds = now() - began_at;
  return result;
}

}  // namespace tpload
