#include <mutex>
#include <pugixml.hpp>

#include "backends/http/remote_store.h"
#include "backends/http/retries.h"
#include "backends/http/s3/aws_credentials.h"
#include "backends/http/url.h"
#include "core/clock.h"
#include "core/errors.h"

namespace tpload::http {
namespace {

constexpr const char* kDigestOfNoBody =
    "x-amz-content-sha256: e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

/// s3://bucket[/key]
struct S3Path {
  explicit S3Path(const std::string& path) {
    const std::string rest = path.substr(std::string_view("s3://").size());
    bucket = rest.substr(0, rest.find('/'));
    key = rest.substr(std::min(bucket.size() + 1, rest.size()));
    if (bucket.empty() || escaped(bucket) != bucket) {
      throw refusal("names no bucket; write it as s3://bucket/prefix, and give any keys in ",
                    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    }
  }

  std::string bucket;
  std::string key;
};

/// The settings that one load goes by, and what it learns on the way.
class S3Session {
 public:
  /// `query` is encoded, and sorted by name, as the signature needs it.
  Request request(const S3Path& object, const std::string& query) {
    const std::lock_guard lock(mutex_);
    if (!credentials_ || now() > renew_at_) renew();
    const std::string region = region_of(object.bucket);
    Request request{
        .url = cat(bucket_url(object.bucket, region), '/', escaped_path(object.key), query),
        .identity = credentials_->identity(region, "s3"),
        .ca_file = settings_.ca_file()};
    if (!credentials_->key_id.empty()) request.identity.headers.emplace_back(kDigestOfNoBody);
    return request;
  }

  bool mends(const std::string& bucket, const Reply& reply) {
    const std::string code = aws_error_code(reply);
    const std::string region = reply.header("x-amz-bucket-region");
    const std::lock_guard lock(mutex_);
    if (!region.empty() && region != region_of(bucket)) {
      regions_[bucket] = region;
      return true;
    }
    const bool has_expired = code == "ExpiredToken" || code == "TokenRefreshRequired";
    // The requests that were in flight fail too, and need no renewal of their own.
    if (has_expired && (reply.attempts > 1 || now() > renewed_at_ + 1)) credentials_.reset();
    const bool has_moved = !region.empty() && (reply.status / 100 == 3 || reply.status == 400);
    return code == "RequestTimeout" || ((has_expired || has_moved) && reply.attempts <= 3);
  }

  std::string signer() {
    const std::lock_guard lock(mutex_);
    return source_;
  }

 private:
  void renew() {
    constexpr double kMarginSeconds = 300;
    credentials_ = find_credentials(settings_);
    source_ = credentials_->source;
    renewed_at_ = now();
    renew_at_ = std::numeric_limits<double>::infinity();
    if (!credentials_->expires_at) return;
    const double left = std::difftime(*credentials_->expires_at, std::time(nullptr));
    renew_at_ = now() + std::max({left - kMarginSeconds, left / 2, 1.0});
  }

  std::string region_of(const std::string& bucket) const {
    return regions_.contains(bucket) ? regions_.at(bucket) : settings_.region();
  }

  std::string bucket_url(const std::string& bucket, const std::string& region) const {
    const auto endpoint = settings_.endpoint("s3");
    const std::string base = endpoint.value_or("https://" + aws_host("s3", region));
    const auto style = settings_.of_profile(settings_.profile(), "s3.addressing_style");
    // AWS's certificate covers no name with a further dot.
    const bool fits_a_host =
        bucket.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
    if (style == "path" || (style != "virtual" && (endpoint || !fits_a_host)))
      return cat(base, '/', bucket);
    const std::size_t host = base.find("//") + 2;
    return cat(base.substr(0, host), bucket, '.', base.substr(host));
  }

  const AwsSettings settings_;
  std::mutex mutex_;
  std::optional<AwsCredentials> credentials_;
  std::string source_;
  double renewed_at_ = 0;
  double renew_at_ = 0;
  std::map<std::string, std::string> regions_;  ///< By bucket, where the server named one.
};

class S3Store final : public RemoteStore {
 public:
  /// A process may change its settings between two loads.
  std::string admit(const std::string& address) const override {
    const S3Path checked(address);
    const std::lock_guard lock(mutex_);
    session_ = std::make_shared<S3Session>();
    return address;
  }

  Entry list(const std::string& path) const override {
    const S3Path named(path);
    const std::string prefix = named.key.empty() ? "" : without_last_slashes(named.key) + '/';
    std::vector<std::string> below;
    for (std::string token;;) {
      const Reply reply = fetch_page(named.bucket, prefix, token);
      // One who may not list may still read.
      if (aws_error_code(reply) == "AccessDenied") return guess(path);
      if (!reply.succeeded()) throw failure(explain(reply));
      const std::string next = read_page(reply.text, prefix, below);
      if (next.empty()) break;
      if (next == token) throw failure("the server's listing never ends; check the endpoint");
      token = next;
    }
    // A folder's own marker, which consoles make, is listed as an empty name.
    Entry entry = folder_holding(below);
    if (!below.empty()) return entry;
    if (!path.ends_with('/') && !prefix.empty() && shows_a_file(probe(path)))
      return {Entry::Kind::file};
    entry.cause = "the bucket has no such object, and none under it; check the address";
    return entry;
  }

  Request request_for(const std::string& path) const override {
    return session()->request(S3Path(path), "");
  }

  bool mends(const std::string& path, const Reply& reply) const override {
    return session()->mends(S3Path(path).bucket, reply);
  }

 private:
  std::shared_ptr<S3Session> session() const {
    const std::lock_guard lock(mutex_);
    if (!session_) session_ = std::make_shared<S3Session>();
    return session_;
  }

  Reply fetch_page(const std::string& bucket, const std::string& prefix,
                   const std::string& token) const {
    const std::string root = "s3://" + bucket;
    const std::string query =
        cat('?', token.empty() ? "" : "continuation-token=" + escaped(token) + '&',
            "delimiter=%2F&list-type=2&prefix=", escaped(prefix));
    return fetch([&] { return session()->request(S3Path(root), query); },
                 [&](const Reply& reply) { return mends(root, reply); });
  }

  /// Gives the token of the next page, if there is one.
  static std::string read_page(const std::string& text, const std::string& prefix,
                               std::vector<std::string>& below) {
    pugi::xml_document document;
    const bool is_xml = document.load_string(text.c_str());
    const pugi::xml_node page = document.child("ListBucketResult");
    const bool goes_on = page.child("IsTruncated").text().as_bool();
    std::string token = goes_on ? page.child_value("NextContinuationToken") : "";
    if (!is_xml || !page || (goes_on && token.empty()))
      throw failure("the server's reply is no whole S3 listing; check AWS_ENDPOINT_URL");
    for (const pugi::xpath_node& each : page.select_nodes("Contents/Key | CommonPrefixes/Prefix")) {
      const std::string_view key = each.node().child_value();
      if (key.starts_with(prefix)) below.emplace_back(key.substr(prefix.size()));
    }
    return token;
  }

  std::string advice(const Reply& reply) const override {
    const std::string code = aws_error_code(reply);
    const std::string named = code.empty() ? "" : cat(" (", code, ")");
    const std::string signer = session()->signer();
    if (reply.status == 404) return named + "; check the address, or upload the object";
    if (code == "RequestTimeTooSkewed") return named + "; set this host's clock";
    if (code == "InvalidObjectState") return named + "; restore the object from its archive";
    if (signer.empty() && reply.status / 100 == 4) {
      return named + ", with no credentials found; set AWS_ACCESS_KEY_ID and " +
             "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE";
    }
    if (reply.status == 403 || code.find("Token") != std::string::npos) {
      return cat(named, "; check the credentials from ", signer,
                 code == "AccessDenied" ? ", that they may read it, and that it is there" : "");
    }
    return named + "; check AWS_REGION and AWS_ENDPOINT_URL";
  }

  mutable std::mutex mutex_;
  mutable std::shared_ptr<S3Session> session_;
};

}  // namespace

std::shared_ptr<const Store> make_s3_store() { return std::make_shared<S3Store>(); }

}  // namespace tpload::http
