#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "store/store.h"

namespace tpload {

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

/// The format readers' way to the stores, so that a job can parse each header once and share the
/// result. In a job, `look` and `parse_each` are collective, and give every rank the same answer.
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
  Entry look(const std::string& path) override { return store_of(path)->list(path); }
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
