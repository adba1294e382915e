#pragma once

#include "engine/reader.h"

namespace tpload {

/// How one round's reads reach a GPU: where they go in pinned memory, and the uploads from there.
class Landing {
 public:
  /// What one reader thread does.
  struct Task {
    std::span<const Read> reads;

    /// If not empty, these bytes of the file come in one call, as they are.
    Range verbatim;

    /// In pinned memory: of the first of those bytes, or else of the first read.
    int64_t offset = 0;
  };

  /// It takes at most twice the round's landing bytes of pinned memory, and a few pages.
  Landing(const Round& round, const Reader& reader);

  const std::vector<Task>& tasks() const { return tasks_; }
  int64_t pinned_bytes() const { return filled_; }
  std::vector<Passage> uploads(std::byte* device, const std::byte* pinned) const;

 private:
  struct Upload {
    int64_t landing = 0;
    Range pinned;
  };

  bool add_verbatim(std::span<const Read> run, const Reader& reader);
  void add_packed(std::span<const Read> run);
  void add_upload(const Read& read, int64_t pinned_offset);

  std::vector<Task> tasks_;
  std::vector<Upload> uploads_;
  int64_t filled_ = 0;
  int64_t spare_ = 0;  ///< What gaps and alignment may still take.
};

}  // namespace tpload
