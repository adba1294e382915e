#include <mutex>

#include "backends/http/remote_store.h"
#include "backends/http/url.h"
#include "core/errors.h"
#include "core/lists.h"

namespace tpload::http {
namespace {

/// Part of a path is as the user typed it, and part is a file's plain name.
std::string as_url_segment(const std::string& segment) {
  const std::string name = unescaped(segment);
  for (const std::string& part : split_text(join(split_text(name, '\\'), "/"), '/')) {
    if (part == "..") throw failure("leads out of its folder; put the file in the folder");
  }
  return escaped(name);
}

/// Any web server. Its paths are URLs without their secrets, which it keeps aside.
class WebStore final : public RemoteStore {
 public:
  std::string admit(const std::string& address) const override {
    UrlParts parts = split_url(address);
    std::string path = parts.origin + parts.path;
    if (parts.query.empty() && parts.user.empty() && parts.password.empty()) return path;
    const std::lock_guard lock(mutex_);
    // A password holds for the whole host; a signature for its file, or all in its folder.
    if (!parts.query.empty()) queries_[without_last_slashes(path) + '/'] = parts.query;
    if (!parts.user.empty() || !parts.password.empty())
      identities_[parts.origin] = {.user = parts.user, .password = parts.password};
    return path;
  }

  Entry list(const std::string& path) const override { return guess(path); }

  Request request_for(const std::string& path) const override {
    const std::size_t root = std::min(path.find('/', path.find("//") + 2), path.size());
    const std::string origin = path.substr(0, root);
    const auto segments = transformed(split_text(path.substr(root), '/'), as_url_segment);
    Request request{.url = origin + join(segments, "/")};
    const std::lock_guard lock(mutex_);
    const auto covers = [&](const auto& known) { return (path + '/').starts_with(known.first); };
    if (const auto query = std::ranges::find_if(queries_, covers); query != queries_.end())
      request.url += '?' + query->second;
    if (const auto known = identities_.find(origin); known != identities_.end())
      request.identity = known->second;
    return request;
  }

 private:
  std::string advice(const Reply& reply) const override {
    if (reply.status == 401 || reply.status == 403)
      return "; check the address, its password, and that its signature has not expired";
    return reply.status == 404 ? "; check the address, or upload the file" : "; check the server";
  }

  mutable std::mutex mutex_;
  mutable std::map<std::string, std::string, std::greater<>> queries_;  ///< The longest path first.
  mutable std::map<std::string, Identity> identities_;                  ///< By origin.
};

}  // namespace

std::shared_ptr<const Store> make_web_store() { return std::make_shared<WebStore>(); }

}  // namespace tpload::http
