#include "formats/weight_files.h"

#include <unordered_set>

#include "core/lists.h"
#include "core/wire.h"
#include "formats/safetensors/safetensors.h"
#include "formats/torch/torch_save.h"

namespace tpload {
namespace {

constexpr std::size_t kMostBadFilesListed = 1000;

void check_distinct(const std::vector<std::string>& paths) {
  std::unordered_set<std::string_view> seen;
  for (const std::string& path : paths) {
    if (!seen.insert(path).second) {
      throw failure(printable(path), ": is listed twice; save the checkpoint again");
    }
  }
}

std::string start_of(const File& file) {
  return file.read({0, std::min<int64_t>(file.size(), 64)});
}

void reject_by_start(const File& file, std::string_view start) {
  if (file.size() == 0) throw failure("is empty; copy or download it again");
  if (start.starts_with("version https://git-lfs")) {
    throw failure("is a Git LFS pointer, not the weights; run `git lfs pull` in its folder");
  }
  if (start.find_first_not_of('\0') == std::string_view::npos) {
    throw failure("starts with zeros, as an unfinished download does; download it again");
  }
  const std::string_view text =
      start.substr(std::min(start.find_first_not_of(" \t\r\n\xef\xbb\xbf"), start.size()));
  for (const std::string_view tag : {"<!DOCTYPE", "<!doctype", "<html", "<HTML", "<?xml"}) {
    if (text.starts_with(tag)) {
      throw failure("is an HTML page, not the weights; download it again from the file's raw ",
                    "address, logged in if the model is gated");
    }
  }
  for (const std::string_view reply : {"{\"error\"", "Entry not found", "Access to model"}) {
    if (text.starts_with(reply)) {
      throw failure("is a server's error message, not the weights: ", in_quotes(text),
                    "; download it again, logged in if the model is gated");
    }
  }
  if (start.starts_with("GGUF")) {
    throw failure("is a GGUF file, which tpload does not read; get the model's safetensors");
  }
}

}  // namespace

void reject_impostors(const File& file) { reject_by_start(file, start_of(file)); }

FileContents read_file_contents(const File& file) {
  const std::string start = start_of(file);
  reject_by_start(file, start);
  if (looks_like_torch_save(start)) return read_torch_save(file, {0, file.size()});
  if (looks_like_safetensors(start) || file.path().ends_with(".safetensors")) {
    return read_safetensors(file);
  }
  throw failure("is neither a safetensors file nor one from torch.save: it starts with ",
                in_quotes(start.substr(0, 16)), "; copy or download it again");
}

std::vector<std::string> parse_weight_files(Storage& storage, const std::vector<std::string>& paths,
                                            Catalog& catalog, const Storage::Parser& parser) {
  check_distinct(paths);
  std::vector<Parsed> parsed = storage.parse_each(paths, parser);
  std::vector<std::string> errors;
  for (std::size_t i = 0; i < paths.size(); ++i) {
    if (!parsed[i].error.empty()) errors.push_back(printable(paths[i]) + ": " + parsed[i].error);
  }
  if (errors.size() == 1) throw failure(errors.front());
  if (!errors.empty()) {
    throw failure(errors.size(), " of ", paths.size(), " files cannot be loaded:\n  ",
                  join(errors, "\n  ", kMostBadFilesListed));
  }

  std::vector<std::string> results;
  results.reserve(paths.size());
  for (std::size_t i = 0; i < paths.size(); ++i) {
    catalog.files.push_back({paths[i], parsed[i].size});
    results.push_back(std::move(parsed[i].result));
  }
  return results;
}

std::vector<StoredTensor> take_tensors(FileContents contents, int file, Catalog& catalog) {
  for (const auto& [name, origin] : contents.origins) {
    if (std::ranges::all_of(origin, [](int64_t offset) { return offset == 0; })) continue;
    throw failure(printable(catalog.files[file].path), ": holds only the part of ", in_quotes(name),
                  " from ", origin,
                  " on; pass the folder of all the shard- files, under the names ",
                  "that they were saved with");
  }
  if (catalog.format.empty()) catalog.format = contents.format;
  std::ranges::move(contents.skipped, std::back_inserter(catalog.skipped));
  std::vector<StoredTensor> tensors;
  tensors.reserve(contents.tensors.size());
  for (auto& [name, view] : contents.tensors) {
    tensors.push_back({std::move(name), view.dtype, view.box.shape, {{file, view}}});
  }
  return tensors;
}

std::vector<std::vector<StoredTensor>> read_weight_files(Storage& storage,
                                                         const std::vector<std::string>& paths,
                                                         Catalog& catalog) {
  const auto parser = [](const File& file) { return to_wire(read_file_contents(file)); };
  int file = static_cast<int>(catalog.files.size());
  return transformed(parse_weight_files(storage, paths, catalog, parser), [&](const auto& result) {
    return take_tensors(from_wire<FileContents>(result), file++, catalog);
  });
}

std::string name_inside(const std::string& name) {
  check_name_length(name);
  std::vector<std::string> parts = split_text(name, '/');
  if (parts.front().empty() || std::ranges::count(parts, "..") > 0 ||
      name.find('\0') != std::string::npos) {
    throw failure("names the file ", in_quotes(name), ", which lies outside the checkpoint's ",
                  "folder; put the file in the folder, or a link to it");
  }
  std::erase_if(parts, [](const std::string& part) { return part.empty() || part == "."; });
  return parts.empty() ? "." : join(parts, "/");
}

std::string path_inside(const std::string& folder, const std::string& name) {
  return path_join(folder, name_inside(name));
}

std::set<std::string> names_within(const std::string& folder,
                                   const std::vector<SourceFile>& files) {
  const std::string start = path_join(folder, "");
  std::set<std::string> names;
  for (const SourceFile& file : files) {
    if (file.path.starts_with(start))
      names.insert(split_text(file.path.substr(start.size()), '/').front());
  }
  return names;
}

}  // namespace tpload
