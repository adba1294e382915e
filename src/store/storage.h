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
/// result. In a job, all calls but `locate` are collective, and give every rank the same answer.
/// An address is the same everywhere, so the job as a whole asks a server for nothing twice.
class Storage {
 public:
  /// For remote files, several run at once.
  using Parser = std::function<std::string(const File&)>;

  virtual ~Storage() = default;

  /// A path that a user gave, in the form that names one version of it and holds no secret.
  std::string pin(const std::string& path);

  Entry look(const std::string& path);

  /// The paths lie in one store.
  std::vector<Parsed> parse_each(const std::vector<std::string>& paths, const Parser& parser);

  const Location& locate(const std::string& path) const { return locations_.at(path); }

  /// `parse_each` for one file; it throws the error, under the path.
  std::string parse(const std::string& path, const Parser& parser);

  /// A whole small file, such as a config or an index.
  std::string read_text(const std::string& path);

 protected:
  /// Of one of several tasks, by its number.
  using Answer = std::function<std::string(std::size_t)>;

  virtual Entry look_locally(const std::string& path) = 0;
  virtual std::vector<Parsed> parse_locally(const std::vector<std::string>& paths,
                                            const Parser& parser) = 0;

  /// Has each of `count` questions to the server of `path` asked once, many at a time.
  virtual std::vector<std::string> ask_server(const std::string& path, std::size_t count,
                                              const Answer& answer) = 0;

  static constexpr int kQuestionsAtOnce = 32;

  /// The first parse of a file counts.
  void remember(const std::string& path, const Location& location) {
    locations_.try_emplace(path, location);
  }
  bool is_located(const std::string& path) const { return locations_.contains(path); }

 private:
  std::string ask_once(const std::string& path, const std::function<std::string()>& answer);

  std::map<std::string, Location> locations_;
  std::map<std::string, Entry> remote_entries_;
  std::map<std::string, std::string> remote_texts_;
};

/// What this process sees.
class LocalStorage final : public Storage {
 private:
  Entry look_locally(const std::string& path) override { return store_of(path)->list(path); }
  std::vector<Parsed> parse_locally(const std::vector<std::string>& paths,
                                    const Parser& parser) override;
  std::vector<std::string> ask_server(const std::string& path, std::size_t count,
                                      const Answer& answer) override;
};

std::string path_join(const std::string& folder, const std::string& name);

/// "." for a bare name.
std::string folder_of(const std::string& path);
std::string name_of(const std::string& path);

}  // namespace tpload
