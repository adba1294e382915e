#pragma once

#include <mutex>

#include "backends/http/remote_store.h"

namespace tpload::http {

/// One version of an object. Every reply is checked to be of that version, and of the range that
/// was asked for, before a byte of it is taken.
class RemoteFile final : public File {
 public:
  /// For a parser: fetches the start of the file, and keeps what small reads fetch.
  RemoteFile(const RemoteStore& store, std::string path);

  /// For the weights: fetches nothing yet, and keeps nothing.
  RemoteFile(const RemoteStore& store, std::string path, Stamp known);

  const Stamp& stamp() const override { return stamp_; }
  void check_unchanged() const override {}
  Access best_access() const override { return Access::remote; }
  void read_into(Range range, std::byte* target) const override;
  void expect_reads(const std::vector<Range>& expected) const override;

 private:
  using Place = std::function<std::span<std::byte>(const Reply&)>;

  Reply ask_for(Range range, const Place& place) const;
  void fetch_start();
  void fetch_into(Range range, std::byte* target) const;
  void require_own_version(const Reply& reply, int64_t size) const;
  void fetch_and_keep(Range range) const;

  /// Null unless all of `range` is kept.
  const char* find_kept(Range range) const;

  const RemoteStore& store_;
  Stamp stamp_;
  bool keeps_reads_;

  mutable std::mutex mutex_;
  mutable std::string shortcut_;
  mutable std::multimap<int64_t, std::string> kept_;  ///< By their offsets. None ever leaves.
};

}  // namespace tpload::http
