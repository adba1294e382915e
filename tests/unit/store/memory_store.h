#pragma once

#include <cstring>
#include <map>

#include "core/errors.h"
#include "store/store.h"

// The least that a store must do.

namespace tpload {

class StringFile final : public File {
 public:
  explicit StringFile(std::string_view bytes, std::string path = "")
      : File(std::move(path)), bytes_(bytes), stamp_{std::ssize(bytes)} {}

  const Stamp& stamp() const override { return stamp_; }
  void check_unchanged() const override {}

  void read_into(Range range, std::byte* target) const override {
    if (range.begin < 0 || range.end > size()) throw failure("ends before byte ", range.end);
    if (range.size() > 0) std::memcpy(target, bytes_.data() + range.begin, range.size());
  }

 private:
  std::string bytes_;
  Stamp stamp_;
};

/// One folder of files.
class MemoryStore final : public Store {
 public:
  MemoryStore(std::string folder, std::map<std::string, std::string> by_name)
      : folder_(std::move(folder)), by_name_(std::move(by_name)) {}

  Entry list(const std::string& path) const override {
    if (find(path) != nullptr) return {Entry::Kind::file};
    if (path != folder_) return {Entry::Kind::missing, "is missing"};
    Entry entry{Entry::Kind::folder};
    for (const auto& [name, bytes] : by_name_) entry.files.push_back(name);
    return entry;
  }

  Stamp stamp_of(const std::string& path) const override { return open(path, {})->stamp(); }

  std::unique_ptr<File> open(const std::string& path, Access /*access*/) const override {
    if (const std::string* bytes = find(path)) return std::make_unique<StringFile>(*bytes, path);
    throw failure("is missing");
  }

 private:
  const std::string* find(const std::string& path) const {
    for (const auto& [name, bytes] : by_name_) {
      if (path == cat(folder_, '/', name)) return &bytes;
    }
    return nullptr;
  }

  std::string folder_;
  std::map<std::string, std::string> by_name_;
};

}  // namespace tpload
