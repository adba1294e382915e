#pragma once

#include <tpload/error.h>

#include "backends/http/client.h"
#include "store/store.h"

namespace tpload::http {

/// Files that are read by HTTP ranges. Stores differ in how they ask for one, and how they list.
class RemoteStore : public Store {
 public:
  Stamp stamp_of(const std::string& path) const final;
  std::unique_ptr<File> open(const std::string& path, Access access) const final;
  std::unique_ptr<File> reopen(const std::string& path, const Stamp& known,
                               Access access) const final;
  int64_t bytes_fetched() const final { return bytes_received(); }

  /// A GET of the whole file.
  virtual Request request_for(const std::string& path) const = 0;

  /// Whether another request for `path` may fare better, given what this reply taught.
  virtual bool mends(const std::string& /*path*/, const Reply& /*reply*/) const { return false; }

  /// The cause and the remedy, for a reply that did not succeed.
  std::string explain(const Reply& reply) const;

 protected:
  /// For a server's answer: what follows "HTTP 403".
  virtual std::string advice(const Reply& reply) const = 0;

  /// Asks for one byte. Throws unless the server has the file, lacks it, or hides which.
  Reply probe(const std::string& path) const;
  static bool shows_a_file(const Reply& probed);

  /// For a server that will not list: the file at `path`, or the usual names under it.
  Entry guess(const std::string& path) const;
};

// For "s3://"; for "http://" and "https://"; and for "hf://".
std::shared_ptr<const Store> make_s3_store();
std::shared_ptr<const Store> make_web_store();
std::shared_ptr<const Store> make_hub_store();

}  // namespace tpload::http
