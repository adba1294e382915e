#include <fstream>
#include <mutex>
#include <regex>

#include "backends/http/remote_store.h"
#include "backends/http/retries.h"
#include "backends/http/url.h"
#include "core/environment.h"
#include "core/errors.h"
#include "core/json.h"
#include "core/lists.h"
#include "store/hub_home.h"
#include "store/storage.h"

namespace tpload::http {
namespace {

/// hf://org/name[@revision][/inner]
struct HubPath {
  explicit HubPath(const std::string& path) {
    constexpr std::size_t kLongest = 4096;
    static const std::regex form(
        R"(hf://([\w.-]+(?:/[\w.-]+)?)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?)");
    std::smatch parts;
    if (path.size() > kLongest || !std::regex_match(path, parts, form))
      throw refusal("names no model; write it as hf://org/name[@revision][/folder]");
    repository = parts[1];
    revision = parts[2].matched ? unescaped(parts[2].str()) : "main";
    inner = without_last_slashes(parts[3]);
  }

  std::string text() const {
    return cat("hf://", repository, '@', escaped(revision), inner.empty() ? "" : "/", inner);
  }

  bool names_a_commit() const {
    return revision.size() == 40 && revision.find_first_not_of("0123456789abcdef") == revision.npos;
  }

  std::string repository;
  std::string revision;
  std::string inner;
};

bool is_switched_on(const char* variable) {
  std::string value = environment(variable).value_or("");
  for (char& letter : value) letter = static_cast<char>(std::toupper(letter));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

/// Empty if there is none.
std::string hub_token() {
  if (is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  std::string token;
  for (const char* variable : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (std::istringstream(environment(variable).value_or("")) >> token) return token;
  }
  std::ifstream(hub_token_file()) >> token;
  return token;
}

Request hub_request(const std::string& path) {
  const std::string endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  Request request{.url = without_last_slashes(endpoint) + path};
  if (const std::string token = hub_token(); !token.empty())
    request.identity.headers.push_back("Authorization: Bearer " + token);
  return request;
}

class HubStore final : public RemoteStore {
 public:
  std::string admit(const std::string& address) const override { return HubPath(address).text(); }

  std::string pin(const std::string& path) const override {
    HubPath named(path);
    if (is_switched_on("HF_HUB_OFFLINE")) {
      if (const auto snapshot = cached_snapshot(named.repository, named.revision))
        return named.inner.empty() ? *snapshot : path_join(*snapshot, named.inner);
      throw failure("HF_HUB_OFFLINE is set, and the cache lacks this model; unset it, or ",
                    "download the model first");
    }
    if (!named.names_a_commit()) named.revision = commit_of(named).id;
    return named.text();
  }

  Entry list(const std::string& path) const override {
    const HubPath named(path);
    const std::string prefix = named.inner.empty() ? "" : named.inner + '/';
    std::vector<std::string> below;
    for (const std::string& file : commit_of(named).files) {
      if (file == named.inner) return {Entry::Kind::file};
      if (file.starts_with(prefix)) below.push_back(file.substr(prefix.size()));
    }
    Entry entry = folder_holding(below);
    if (below.empty()) entry.cause = "is not in this revision of the model; check the address";
    return entry;
  }

  Request request_for(const std::string& path) const override {
    const HubPath named(path);
    return hub_request(cat('/', named.repository, "/resolve/", escaped(named.revision), '/',
                           escaped_path(named.inner)));
  }

 private:
  struct Commit {
    std::string id;
    std::vector<std::string> files;
  };

  /// A commit never changes, so one reply serves all its folders.
  Commit commit_of(const HubPath& named) const {
    const auto request_at = [&](const std::string& revision) {
      return hub_request(cat("/api/models/", named.repository, "/revision/", escaped(revision)));
    };
    const Request request = request_at(named.revision);
    if (const std::lock_guard lock(mutex_); request.url == latest_url_ && named.names_a_commit())
      return latest_;
    const Reply reply = fetch(request);
    if (!reply.succeeded()) throw failure(explain(reply));
    Commit commit = within("the Hub's reply", [&] {
      const SortedJson json = parse_json(reply.text);
      const auto name = [](const auto& file) { return file.at("rfilename").text(); };
      return Commit{JsonField(json).at("sha").text(),
                    transformed(JsonField(json).at("siblings").items(), name)};
    });
    const std::lock_guard lock(mutex_);
    latest_url_ = request_at(commit.id).url;
    return latest_ = std::move(commit);
  }

  std::string advice(const Reply& reply) const override {
    const std::string code = reply.header("x-error-code");
    const std::string named = code.empty() ? "" : cat(" (", printable(code), ")");
    if (reply.status == 401 || reply.status == 403) {
      return named +
             "; check the model's name and, if it is gated or private, set HF_TOKEN to a "
             "token that may read it";
    }
    return named + "; check the model's name, its revision and HF_ENDPOINT";
  }

  mutable std::mutex mutex_;
  mutable std::string latest_url_;
  mutable Commit latest_;
};

}  // namespace

std::shared_ptr<const Store> make_hub_store() { return std::make_shared<HubStore>(); }

}  // namespace tpload::http
