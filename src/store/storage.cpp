#include "store/storage.h"

#include <filesystem>

#include "core/byte_size.h"
#include "core/errors.h"

namespace tpload {

namespace fs = std::filesystem;

std::string Storage::parse(const std::string& path, const Parser& parser) {
  Parsed parsed = std::move(parse_each({path}, parser).front());
  if (!parsed.error.empty()) throw failure(printable(path), ": ", parsed.error);
  return std::move(parsed.result);
}

std::string Storage::read_text(const std::string& path) {
  return parse(path, [](const File& file) {
    constexpr int64_t kLongestText = 64 * kMiB;
    if (file.size() > kLongestText) {
      throw failure("has ", format_byte_size(file.size()), ", over the limit of ",
                    format_byte_size(kLongestText), " for JSON; is it the right file?");
    }
    return file.read({0, file.size()});
  });
}

std::vector<Parsed> LocalStorage::parse_each(const std::vector<std::string>& paths,
                                             const Parser& parser) {
  std::vector<Parsed> all(paths.size());
  for (std::size_t i = 0; i < paths.size(); ++i) {
    try {
      const auto file = open_file(paths[i]);
      stamps_.try_emplace(paths[i], file->stamp());
      all[i].size = file->size();
      all[i].result = parser(*file);
    } catch (const Error& error) {
      all[i].error = error.what();
    }
  }
  return all;
}

std::string path_join(const std::string& folder, const std::string& name) {
  return fs::path(folder) / name;
}

std::string folder_of(const std::string& path) {
  const fs::path parent = fs::path(path).parent_path();
  return parent.empty() ? "." : parent.string();
}

std::string name_of(const std::string& path) { return fs::path(path).filename(); }

}  // namespace tpload
