#include "store/hub_home.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "core/environment.h"
#include "core/text.h"

// huggingface_hub expands paths with Python's expanduser and expandvars. wordexp is no match for
// them: it splits at spaces, removes quotes, and drops variables that are not set.

namespace tpload {
namespace {

/// Of this process's user if `user` is empty.
std::optional<std::string> home_of(const std::string& user) {
  if (auto home = environment("HOME"); home && user.empty()) return home;
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> texts{};
  if (user.empty()) {
    getpwuid_r(getuid(), &entry, texts.data(), texts.size(), &found);
  } else {
    getpwnam_r(user.c_str(), &entry, texts.data(), texts.size(), &found);
  }
  if (found == nullptr) return std::nullopt;
  return found->pw_dir;
}

std::string with_home_expanded(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const std::size_t end = std::min(path.find('/'), path.size());
  const auto home = home_of(path.substr(1, end - 1));
  return home ? *home + path.substr(end) : path;
}

/// $NAME and ${NAME}; one that is not set stays as it is.
std::string with_variables_expanded(std::string path) {
  constexpr const char* kNameCharacters =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
  for (std::size_t at = path.find('$'); at != std::string::npos; at = path.find('$', at)) {
    const bool braced = path[at + 1] == '{' && path.find('}', at) != std::string::npos;
    const std::size_t begin = at + (braced ? 2 : 1);
    const std::size_t end = std::min(
        braced ? path.find('}', at) : path.find_first_not_of(kNameCharacters, begin), path.size());
    const std::size_t length = end + (braced ? 1 : 0) - at;
    const char* value = std::getenv(path.substr(begin, end - begin).c_str());
    const std::string replacement = value != nullptr ? value : path.substr(at, length);
    path.replace(at, length, replacement);
    at += replacement.size();
  }
  return path;
}

std::string hub_home() {
  const std::string cache = environment("XDG_CACHE_HOME").value_or("~/.cache");
  return expanded_path(environment("HF_HOME").value_or(cache + "/huggingface"));
}

std::string hub_cache_folder() {
  for (const char* variable : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (const auto folder = environment(variable)) return expanded_path(*folder);
  }
  // huggingface_hub expands it once more, so a variable may hold "~" or another variable.
  return expanded_path(hub_home() + "/hub");
}

}  // namespace

std::string expanded_path(const std::string& path) {
  return with_variables_expanded(with_home_expanded(path));
}

std::optional<std::string> cached_snapshot(const std::string& repository, std::string revision) {
  const std::string folder =
      cat(hub_cache_folder(), "/models--", join(split_text(repository, '/'), "--"));
  std::ifstream(cat(folder, "/refs/", revision)) >> revision;
  const std::string snapshot = cat(folder, "/snapshots/", revision);
  std::error_code error;
  return std::filesystem::is_directory(snapshot, error) ? std::optional(snapshot) : std::nullopt;
}

std::string hub_token_file() {
  return expanded_path(environment("HF_TOKEN_PATH").value_or(hub_home() + "/token"));
}

}  // namespace tpload
