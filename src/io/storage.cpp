#include "io/storage.h"

#include <algorithm>
#include <filesystem>

#include "core/byte_size.h"
#include "core/errors.h"

namespace tpload {

namespace fs = std::filesystem;

bool Entry::has_file(std::string_view name) const {
  return std::find(files.begin(), files.end(), name) != files.end();
}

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

Entry LocalStorage::look(const std::string& path) {
  Entry entry;
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (!error && !fs::is_directory(status)) return {Entry::Kind::file};
  if (!error) {
    for (fs::directory_iterator next(path, error), end; !error && next != end;
         next.increment(error)) {
      std::error_code dangling;
      (next->is_directory(dangling) ? entry.folders : entry.files)
          .push_back(next->path().filename());
    }
  }
  if (error) return {Entry::Kind::missing, unreachable_cause(path, error.value())};
  entry.kind = Entry::Kind::folder;
  std::sort(entry.files.begin(), entry.files.end(), natural_less);
  std::sort(entry.folders.begin(), entry.folders.end(), natural_less);
  return entry;
}

std::vector<Parsed> LocalStorage::parse_each(const std::vector<std::string>& paths,
                                             const Parser& parser) {
  std::vector<Parsed> all(paths.size());
  for (std::size_t i = 0; i < paths.size(); ++i) {
    try {
      const File file(paths[i]);
      stamps_.try_emplace(paths[i], file.stamp());
      all[i].size = file.size();
      all[i].result = parser(file);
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
