#include "store/store.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <set>

#include "core/address.h"
#include "core/errors.h"
#include "core/plugin.h"
#include "store/local/local_store.h"

namespace tpload {
namespace {

struct Mounts {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<const Store>, std::greater<>> by_prefix{
      {"", make_local_store()}};
};

/// Never destroyed, since a thread that hangs in a read may outlast `main`.
Mounts& mounts() {
  static auto* const all = new Mounts;
  return *all;
}

/// libcurl and TLS take longer to load than a local `inspect` takes in all.
void mount_remote_stores() {
  const Plugin plugin("libtpload_http.so", RTLD_NOW);
  if (plugin.lacks("libtpload_http.so")) {
    throw refusal("this tpload was built without remote stores; install libcurl and pugixml with ",
                  "their headers, and rebuild with -DTPLOAD_WITH_HTTP=ON");
  }
  if (plugin.lacks("libcurl")) throw failure("libcurl was not found; install libcurl4");
  plugin.function<void()>("tpload_mount_remote_stores")();
}

}  // namespace

bool Entry::has_file(std::string_view name) const {
  return std::find(files.begin(), files.end(), name) != files.end();
}

Entry folder_holding(const std::vector<std::string>& paths) {
  using Names = std::set<std::string, decltype(&natural_less)>;
  Names files(natural_less);
  Names folders(natural_less);
  for (const std::string& path : paths) {
    const std::string name = path.substr(0, path.find('/'));
    if (!name.empty() && name != "." && name != "..") (name == path ? files : folders).insert(name);
  }
  return {.kind = paths.empty() ? Entry::Kind::missing : Entry::Kind::folder,
          .files = {files.begin(), files.end()},
          .folders = {folders.begin(), folders.end()}};
}

std::string File::read(Range range) const {
  if (range.begin < 0 || range.end < range.begin || range.end > size()) {
    throw failure("has ", size(), " bytes, but points at bytes ", range.begin, " to ", range.end,
                  "; it is cut short or damaged, so copy or download it again");
  }
  std::string bytes(range.size(), '\0');
  read_into(range, reinterpret_cast<std::byte*>(bytes.data()));
  return bytes;
}

void File::read_aligned(Range range, std::byte* aligned_target) const {
  read_into({round_down(range.begin, kDirectAlignment), range.end}, aligned_target);
}

void mount_store(const std::string& prefix, std::shared_ptr<const Store> store) {
  const std::lock_guard lock(mounts().mutex);
  mounts().by_prefix[prefix] = std::move(store);
}

std::shared_ptr<const Store> store_of(const std::string& path) {
  if (is_address(path)) {
    [[maybe_unused]] static const bool mounted = (mount_remote_stores(), true);
  }
  const std::lock_guard lock(mounts().mutex);
  const auto holds = [&](const auto& mount) { return path.starts_with(mount.first); };
  const auto& [prefix, store] = *std::ranges::find_if(mounts().by_prefix, holds);
  if (prefix.empty() && is_address(path))
    throw refusal("tpload reads no such address; use s3://, https://, http://, hf:// or a path");
  return store;
}

std::string admit_address(const std::string& address) {
  return within(printable(address), [&] { return store_of(address)->admit(address); });
}

}  // namespace tpload
