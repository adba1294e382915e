#include "store/store.h"

#include <map>
#include <mutex>

#include "core/errors.h"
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

}  // namespace

bool Entry::has_file(std::string_view name) const {
  return std::find(files.begin(), files.end(), name) != files.end();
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
  const std::lock_guard lock(mounts().mutex);
  const auto holds = [&](const auto& mount) { return path.starts_with(mount.first); };
  return std::ranges::find_if(mounts().by_prefix, holds)->second;
}

}  // namespace tpload
