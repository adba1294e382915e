#include "backends/http/remote_store.h"

#include "backends/http/remote_file.h"
#include "backends/http/retries.h"
#include "core/errors.h"
#include "store/storage.h"
#include "store/usual_names.h"

namespace tpload::http {

Stamp RemoteStore::stamp_of(const std::string& path) const {
  return RemoteFile(*this, path).stamp();
}

std::unique_ptr<File> RemoteStore::open(const std::string& path, Access /*access*/) const {
  return std::make_unique<RemoteFile>(*this, path);
}

std::unique_ptr<File> RemoteStore::reopen(const std::string& path, const Stamp& known,
                                          Access /*access*/) const {
  return std::make_unique<RemoteFile>(*this, path, known);
}

std::string RemoteStore::explain(const Reply& reply) const {
  return is_answer(reply) ? describe(reply) + advice(reply) : describe(reply);
}

// It is no HEAD, since a signed URL holds for GET alone.
Reply RemoteStore::probe(const std::string& path) const {
  std::array<std::byte, 1> first{};
  const auto make_request = [&] {
    Request request = request_for(path);
    request.headers.emplace_back("Range: bytes=0-0");
    request.place_body = [&](const Reply&) { return std::span(first); };
    return request;
  };
  Reply reply = fetch(make_request, [&](const Reply& each) { return mends(path, each); });
  // A bucket gives 403 for a missing key, to one who may not list it.
  constexpr std::array<long, 4> kTelling{403, 404, 410, 416};
  if (reply.succeeded() || (is_answer(reply) && std::ranges::count(kTelling, reply.status) > 0))
    return reply;
  throw failure(explain(reply));
}

/// A page is a folder's index, or what some servers give for any name. An empty file gives 416.
bool RemoteStore::shows_a_file(const Reply& probed) {
  return probed.status == 416 ||
         (probed.succeeded() && !probed.header("content-type").starts_with("text/html"));
}

Entry RemoteStore::guess(const std::string& path) const {
  if (!path.ends_with('/') && shows_a_file(probe(path))) return {Entry::Kind::file};
  Entry entry = find_usual_names(path, [&](const std::string& inner) {
    return within(printable(name_of(inner)), [&] { return shows_a_file(probe(inner)); });
  });
  if (entry.kind == Entry::Kind::folder) return entry;
  const Reply reply = probe(path.ends_with('/') ? path + "config.json" : path);
  entry.cause = "is no file, and holds none with a checkpoint's usual name: " +
                (reply.succeeded() ? "the server gives a web page; name the files' raw address"
                                   : explain(reply));
  return entry;
}

}  // namespace tpload::http
