#include "store/storage.h"

#include <filesystem>

#include "core/address.h"
#include "core/byte_size.h"
#include "core/errors.h"
#include "core/json_text.h"
#include "core/wire.h"
#include "core/worker_pool.h"

namespace tpload {
namespace {

namespace fs = std::filesystem;

struct ParsedVersion {
  Parsed parsed;
  Stamp stamp;

  auto fields() { return std::tie(parsed, stamp); }
};

ParsedVersion parse_version(const std::string& path, const Storage::Parser& parser) {
  try {
    const auto file = open_file(path);
    return {{"", file->size(), parser(*file)}, file->stamp()};
  } catch (const Error& error) {
    return {{error.what()}};
  }
}

}  // namespace

/// An error, too, is an answer that all ranks share.
std::string Storage::ask_once(const std::string& path, const std::function<std::string()>& answer) {
  const auto caught = [&](std::size_t) {
    try {
      return to_wire(std::optional<ErrorKind>(), answer());
    } catch (const Error& error) {
      return to_wire(std::optional(error.kind()), std::string(error.what()));
    }
  };
  std::optional<ErrorKind> fault;
  std::string text;
  WireReader(ask_server(path, 1, caught).front())(fault, text);
  if (fault) throw Error(*fault, cat(printable(path), ": ", text));
  return text;
}

std::string Storage::pin(const std::string& path) {
  if (!is_address(path)) return path;
  const std::string admitted = admit_address(path);
  return ask_once(admitted, [&] { return store_of(admitted)->pin(admitted); });
}

Entry Storage::look(const std::string& path) {
  if (!is_address(path)) return look_locally(path);
  const std::string key = path_join(path, "");
  if (const auto known = remote_entries_.find(key); known != remote_entries_.end())
    return known->second;
  const auto list = [&] { return to_wire(store_of(path)->list(path)); };
  return remote_entries_[key] = from_wire<Entry>(ask_once(path, list));
}

std::vector<Parsed> Storage::parse_each(const std::vector<std::string>& paths,
                                        const Parser& parser) {
  if (paths.empty() || !is_address(paths.front())) return parse_locally(paths, parser);
  const auto parse_one = [&](std::size_t i) { return to_wire(parse_version(paths[i], parser)); };
  std::vector<Parsed> all;
  for (const std::string& answer : ask_server(paths.front(), paths.size(), parse_one)) {
    auto [parsed, stamp] = from_wire<ParsedVersion>(answer);
    const std::string& path = paths[all.size()];
    if (parsed.error.empty()) remember(path, {path, std::move(stamp)});
    all.push_back(std::move(parsed));
  }
  return all;
}

std::string Storage::parse(const std::string& path, const Parser& parser) {
  Parsed parsed = std::move(parse_each({path}, parser).front());
  if (!parsed.error.empty()) throw failure(printable(path), ": ", parsed.error);
  return std::move(parsed.result);
}

std::string Storage::read_text(const std::string& path) {
  if (const auto known = remote_texts_.find(path); known != remote_texts_.end())
    return known->second;
  std::string text = parse(path, [](const File& file) {
    if (file.size() > kLongestJson) {
      throw failure("has ", format_byte_size(file.size()), ", over the limit of ",
                    format_byte_size(kLongestJson), " for JSON; is it the right file?");
    }
    return file.read({0, file.size()});
  });
  if (is_address(path)) remote_texts_[path] = text;
  return text;
}

std::vector<Parsed> LocalStorage::parse_locally(const std::vector<std::string>& paths,
                                                const Parser& parser) {
  std::vector<Parsed> all;
  for (const std::string& path : paths) {
    auto [parsed, stamp] = parse_version(path, parser);
    if (parsed.error.empty()) remember(path, {path, std::move(stamp)});
    all.push_back(std::move(parsed));
  }
  return all;
}

std::vector<std::string> LocalStorage::ask_server(const std::string& /*path*/, std::size_t count,
                                                  const Answer& answer) {
  std::vector<std::string> answers(count);
  run_on_threads(count, kQuestionsAtOnce, [&](std::size_t i) { answers[i] = answer(i); });
  return answers;
}

std::string path_join(const std::string& folder, const std::string& name) {
  return fs::path(folder) / name;
}

std::string folder_of(const std::string& path) {
  const fs::path parent = fs::path(path).parent_path();
  return parent.empty() ? "." : parent.string();
}

std::string name_of(const std::string& path) { return fs::path(path).filename(); }

}  // namespace tpload
