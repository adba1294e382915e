#include "formats/saved/manifest.h"

#include "core/errors.h"
#include "core/json.h"
#include "core/lists.h"
#include "core/most_ranks.h"
#include "formats/limits.h"

namespace tpload {
namespace {

using ManifestField = JsonField<SortedJson>;

/// Over all tensors. They share their box sets, so a small manifest could ask for any number.
constexpr std::size_t kMostSavedBoxes = std::size_t{1} << 24;

int index_below(const ManifestField& field, int64_t limit) {
  if (field.count() >= limit) field.reject(cat("must be below ", limit));
  return static_cast<int>(field.count());
}

std::vector<int> rising_indexes(const std::vector<ManifestField>& fields, int64_t limit) {
  std::vector<int> indexes;
  indexes.reserve(fields.size());
  for (const ManifestField& field : fields) {
    const int index = index_below(field, limit);
    if (!indexes.empty() && index <= indexes.back()) field.reject("must be above the one before");
    indexes.push_back(index);
  }
  return indexes;
}

DType manifest_dtype(const ManifestField& field) {
  const auto dtype = dtype_from_name(field.text());
  if (!dtype) field.reject(cat("unknown dtype ", in_quotes(field.text())));
  return *dtype;
}

std::string manifest_digest(const ManifestField& field) {
  std::string text = field.text();
  if (text.size() != 16 || text.find_first_not_of("0123456789abcdef") != std::string::npos)
    field.reject("expected 16 lower-case hexadecimal digits");
  return text;
}

Manifest::RankFile parse_rank_file(const ManifestField& file, int64_t ranks) {
  const auto label = file.find("label");
  return {file.at("name").text(), index_below(file.at("rank"), ranks),
          manifest_digest(file.at("digest")), label ? label->text() : ""};
}

Manifest::SavedBox parse_saved_box(const ManifestField& box, int tp) {
  Manifest::SavedBox saved{{box.at("origin").dims(), box.at("shape").dims()}};
  for (const ManifestField& holder : box.at("holders").items()) {
    const int tp_index = index_below(holder.at("tp"), tp);
    if (!saved.holders.empty() && tp_index <= saved.holders.back().tp_index)
      holder.at("tp").reject("must be above the one before");
    saved.holders.push_back({tp_index, holder.at("at").dims()});
  }
  if (saved.holders.empty()) box.reject("has no holder");
  return saved;
}

void parse_saved_tensors(const ManifestField& tensors, Manifest& manifest) {
  std::size_t boxes = 0;
  for (const auto& [name, tensor] : tensors.members()) {
    const std::size_t set = index_below(tensor.at("boxes"), std::ssize(manifest.box_sets));
    manifest.tensors.push_back({name, manifest_dtype(tensor.at("dtype")), tensor.at("shape").dims(),
                                rising_indexes(tensor.at("stages").items(), manifest.pp), set});
    if (manifest.tensors.back().stages.empty()) tensor.at("stages").reject("is empty");
    boxes += manifest.box_sets[set].size();
  }
  if (boxes > kMostSavedBoxes) throw over_limit(kMostSavedBoxes, "boxes");
}

Json box_set_json(const std::vector<Manifest::SavedBox>& boxes) {
  Json set = Json::array();
  for (const auto& [box, holders] : boxes) {
    Json held = Json::array();
    for (const auto& [tp_index, at] : holders)
      held.push_back({{"tp", tp_index}, {"at", to_json(at)}});
    set.push_back(
        {{"origin", to_json(box.origin)}, {"shape", to_json(box.shape)}, {"holders", held}});
  }
  return set;
}

/// One line for each item keeps a large manifest small and still readable.
std::string one_per_line(const Json& container) {
  std::vector<std::string> lines;
  for (const auto& entry : container.items()) {
    lines.push_back((container.is_object() ? dump_json(entry.key()) + ": " : "") +
                    dump_json(entry.value(), -1));
  }
  return cat(container.is_object() ? '{' : '[', "\n    ", join(lines, ",\n    "), "\n  ",
             container.is_object() ? '}' : ']');
}

}  // namespace

std::string rank_file_name(int rank, int part) {
  return cat("model-rank-", rank, "-part-", part, ".safetensors");
}

std::string rank_file_label(int rank, int part, const std::string& digest) {
  return cat("rank ", rank, " part ", part, ' ', digest);
}

std::string format_manifest(const Manifest& manifest) {
  Json files = Json::array();
  for (const auto& [name, rank, digest, label] : manifest.files)
    files.push_back({{"name", name}, {"rank", rank}, {"digest", digest}, {"label", label}});
  const Json box_sets = transformed(manifest.box_sets, box_set_json);
  Json tensors = Json::object();
  for (const Manifest::Tensor& tensor : manifest.tensors) {
    append_member(tensors, tensor.name,
                  {{"dtype", info(tensor.dtype).name},
                   {"shape", to_json(tensor.shape)},
                   {"stages", tensor.stages},
                   {"boxes", tensor.boxes}});
  }
  Json digests = Json::object();
  for (const auto& [name, digest] : manifest.digests) append_member(digests, name, digest);
  Json head = {{"version", Manifest::kVersion},
               {"mesh", {{"tp", manifest.tp}, {"pp", manifest.pp}, {"dp", manifest.dp}}},
               {"layout", manifest.layout},
               {"config", manifest.config.empty() ? Json() : Json(manifest.config)},
               {"dtype", manifest.dtype ? Json(info(*manifest.dtype).name) : Json()}};
  if (!manifest.architecture.empty()) head["architecture"] = manifest.architecture;
  std::string text = "{\n";
  for (const auto& entry : head.items()) {
    text += cat("  \"", entry.key(), "\": ", dump_json(entry.value(), -1), ",\n");
  }
  return cat(text, "  \"files\": ", one_per_line(files),
             ",\n  \"box_sets\": ", one_per_line(box_sets),
             ",\n  \"tensors\": ", one_per_line(tensors),
             ",\n  \"digests\": ", one_per_line(digests), "\n}\n");
}

Manifest parse_manifest(std::string_view text) {
  const SortedJson json = parse_json(text);
  const ManifestField root(json);
  if (const int64_t version = root.at("version").count(); version != Manifest::kVersion) {
    throw failure("has format version ", version, ", and this tpload reads ", Manifest::kVersion,
                  "; use a newer tpload");
  }
  Manifest manifest;
  const ManifestField mesh = root.at("mesh");
  manifest.tp = index_below(mesh.at("tp"), kMostRanks + 1);
  manifest.pp = index_below(mesh.at("pp"), kMostRanks + 1);
  manifest.dp = index_below(mesh.at("dp"), kMostRanks + 1);
  const int64_t ranks = int64_t{manifest.tp} * manifest.pp * manifest.dp;
  if (ranks < 1 || ranks > kMostRanks) mesh.reject("is no possible mesh");
  manifest.layout = root.at("layout").text();
  if (const auto config = root.find("config")) manifest.config = config->text();
  if (const auto dtype = root.find("dtype")) manifest.dtype = manifest_dtype(*dtype);
  if (const auto architecture = root.find("architecture"))
    manifest.architecture = architecture->text();
  for (const ManifestField& file : root.at("files").items())
    manifest.files.push_back(parse_rank_file(file, ranks));
  for (const ManifestField& set : root.at("box_sets").items()) {
    auto& boxes = manifest.box_sets.emplace_back();
    for (const ManifestField& box : set.items()) boxes.push_back(parse_saved_box(box, manifest.tp));
  }
  parse_saved_tensors(root.at("tensors"), manifest);
  for (const auto& [name, digest] : root.at("digests").members())
    manifest.digests.emplace_back(name, manifest_digest(digest));
  return manifest;
}

}  // namespace tpload
