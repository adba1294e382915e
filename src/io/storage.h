#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "io/file.h"

namespace tpload {

/// What lies at a path.
struct Entry {
  enum class Kind : std::uint8_t { missing, file, folder };

  Kind kind = Kind::missing;
  std::string cause;               ///< Why it is missing.
  std::vector<std::string> files;  ///< Names in a folder, in natural order; dangling links too.
  std::vector<std::string> folders;

  /// If the ranks of a job find different things there, the above is their sum, and these are the
  /// parts.
  std::vector<Entry> parts;
  std::string seen_by;  ///< Of a part: the first rank that finds it.

  bool has_file(std::string_view name) const;
  auto fields() { return std::tie(kind, cause, files, folders); }
};

/// What a parser made of one file.
struct Parsed {
  std::string error;  ///< Without the path. If it is empty, the rest holds.
  int64_t size = 0;
  std::string result;

  auto fields() { return std::tie(error, size, result); }
};

/// A file that has been parsed, as this rank finds it.
struct Location {
  std::string path;
  Stamp stamp;               ///< When it was first parsed.
  std::vector<int> readers;  ///< The ranks that can see it, in order; empty if all can.
};

/// The format readers' way to files, so that a job can parse each header once and share the result.
/// In a job, `look` and `parse_each` are collective, and give every rank the same answer.
class Storage {
 public:
  using Parser = std::function<std::string(const File&)>;

  virtual ~Storage() = default;

  virtual Entry look(const std::string& path) = 0;
  virtual std::vector<Parsed> parse_each(const std::vector<std::string>& paths,
                                         const Parser& parser) = 0;
  virtual Location locate(const std::string& path) const = 0;

  /// `parse_each` for one file; it throws the error, under the path.
  std::string parse(const std::string& path, const Parser& parser);

  /// A whole small file, such as a config or an index.
  std::string read_text(const std::string& path);
};

/// What this process sees.
class LocalStorage final : public Storage {
 public:
  Entry look(const std::string& path) override;
  std::vector<Parsed> parse_each(const std::vector<std::string>& paths,
                                 const Parser& parser) override;
  Location locate(const std::string& path) const override { return {path, stamps_.at(path), {}}; }

 private:
  std::map<std::string, Stamp> stamps_;
};

std::string path_join(const std::string& folder, const std::string& name);

/// "." for a bare name.
std::string folder_of(const std::string& path);
std::string name_of(const std::string& path);

}  // namespace tpload
