#include <sys/mman.h>
#include <unistd.h>

#include "backends/http/remote_store.h"
#include "backends/http/s3/aws_credentials.h"
#include "backends/http/url.h"
#include "core/address.h"
#include "fuzzing.h"
#include "scripted_client.h"

namespace tpload {
namespace {

using Variables = std::map<std::string, std::string>;

const Variables kKeys{{"AWS_ACCESS_KEY_ID", "key"}, {"AWS_SECRET_ACCESS_KEY", "secret"}};

/// Gives the path of a file in memory, which holds `text` until the next call.
std::string as_file(const std::string& text) {
  static const int file = memfd_create("text", MFD_CLOEXEC);
  require(ftruncate(file, 0) == 0 && pwrite(file, text.data(), text.size(), 0) == std::ssize(text),
          "the file is written");
  return cat("/proc/self/fd/", file);
}

/// No key, profile or token of the developer's own is ever read.
void set_only(Variables variables) {
  variables.insert({{"AWS_CONFIG_FILE", "/dev/null"},
                    {"AWS_SHARED_CREDENTIALS_FILE", "/dev/null"},
                    {"AWS_EC2_METADATA_DISABLED", "true"},
                    {"AWS_ENDPOINT_URL", "http://store.invalid"},
                    {"HF_ENDPOINT", "http://hub.invalid"},
                    {"HF_TOKEN_PATH", "/dev/null"}});
  clearenv();
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
}

void read_as_address(const std::string& text) {
  set_only(kKeys);
  without_secrets(text);
  const auto store = text.starts_with("s3://")   ? http::make_s3_store()
                     : text.starts_with("hf://") ? http::make_hub_store()
                                                 : http::make_web_store();
  const bool is_web = text.starts_with("http://") || text.starts_with("https://");
  if (!is_web && !text.starts_with("s3://") && !text.starts_with("hf://")) return;
  const std::string path = store->admit(text);
  require(store->admit(path) == path, "an admitted address stays as it is");
  const std::string url = dynamic_cast<const http::RemoteStore&>(*store).request_for(path).url;
  const std::string origin = http::split_url(url).origin;
  require(is_web ? origin == http::split_url(text).origin : origin.ends_with(".invalid"),
          "a request goes to the host that was named");
  if (!is_web) return;
  const http::UrlParts parts = http::split_url(path);
  require(parts.query.empty() && parts.user.empty() && parts.password.empty(),
          "an admitted address holds no secret");
}

/// It looks for no credentials, which might run a command that the text names.
void read_as_aws_file(const std::string& text, const char* variable) {
  set_only({{variable, as_file(text)}, {"AWS_ENDPOINT_URL", ""}});
  const http::AwsSettings settings;
  settings.endpoint("s3");
  const std::string host = http::aws_host("s3", settings.region());
  require(host.find_first_of("/?#@") == std::string::npos, "a region stays within the host's name");
}

void take_credentials(const Variables& source) {
  set_only(source);
  const http::AwsCredentials issued = http::find_credentials(http::AwsSettings());
  require(!issued.key_id.empty() && !issued.secret.empty(), "issued credentials are whole");
}

void list_folder(const Store& store, const std::string& address) {
  set_only(kKeys);
  const Entry entry = store.list(store.pin(store.admit(address)));
  for (const auto& names : {entry.files, entry.folders}) {
    for (const std::string& name : names) {
      require(!name.empty() && name != ".." && name.find('/') == std::string::npos,
              "a listed name lies in its folder");
    }
  }
}

void read_file_ends() {
  const auto store = http::make_web_store();
  const std::string path = "http://web.invalid/file";
  const auto file = store->open(path, Access::remote);
  require(file->size() >= 0, "a size is not negative");
  const int64_t few = std::min<int64_t>(file->size(), 8);
  file->read({0, few});
  store->reopen(path, file->stamp(), Access::remote)->read({file->size() - few, file->size()});
}

}  // namespace

/// The first byte says what follows: a text, or a server's replies with zero bytes between them.
void fuzz(std::string_view input) {
  if (input.empty()) return;
  const char kind = input.front();
  input.remove_prefix(1);
  std::vector<std::string> parts{take_part(input)};
  while (!input.empty()) parts.push_back(take_part(input));
  http::script_replies(parts);
  if (kind == 'a') read_as_address(parts.front());
  if (kind == 'c') read_as_aws_file(parts.front(), "AWS_CONFIG_FILE");
  if (kind == 'k') read_as_aws_file(parts.front(), "AWS_SHARED_CREDENTIALS_FILE");
  if (kind == 'j')
    take_credentials({{"AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://role.invalid"}});
  if (kind == 'x')
    take_credentials({{"AWS_WEB_IDENTITY_TOKEN_FILE", as_file("token")}, {"AWS_ROLE_ARN", "role"}});
  if (kind == 's') list_folder(*http::make_s3_store(), "s3://bucket/folder");
  if (kind == 'h') list_folder(*http::make_hub_store(), "hf://org/name/folder");
  if (kind == 'r') read_file_ends();
}

}  // namespace tpload
