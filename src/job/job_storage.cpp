#include "job/job_storage.h"

#include <filesystem>
#include <set>
#include <unordered_map>

#include "core/address.h"
#include "core/errors.h"
#include "core/lists.h"
#include "core/wire.h"
#include "core/worker_pool.h"

namespace tpload {
namespace {

/// What one rank made of one copy of a file.
struct Reading {
  Parsed parsed;
  std::uint64_t fingerprint = 0;

  auto fields() { return std::tie(parsed, fingerprint); }
};

/// Two revisions of a model often have equal headers, so a few weights are compared as well.
std::uint64_t fingerprint_of(const File& file, const std::string& parsed) {
  constexpr int kSamples = 8;
  std::string sampled = to_wire(file.size(), hash_bytes(parsed));
  for (int sample = 1; sample <= kSamples; ++sample) {
    const int64_t end = file.size() / kSamples * sample;
    sampled += file.read({std::max<int64_t>(end - 4 * kKiB, 0), end});
  }
  return hash_bytes(sampled);
}

Reading read_copy(const std::string& path, const Storage::Parser& parser, bool compared) {
  Reading reading;
  try {
    const auto file = open_file(path);
    reading.parsed = {"", file->size(), parser(*file)};
    if (compared) reading.fingerprint = fingerprint_of(*file, reading.parsed.result);
  } catch (const Error& error) {
    reading.parsed.error = error.what();
  }
  return reading;
}

/// What the ranks said, with each different text once: on shared storage, all sites say the same.
struct Answers {
  std::vector<std::string> texts;  ///< In the order of the first rank that gave each.
  std::vector<int> speakers;       ///< That rank, by text.
  std::vector<int> text_of;        ///< By rank.
};

/// Ranks sorted by what they say. Kinds are numbered in the order of the first rank of each.
struct Kinds {
  std::vector<int> first_ranks;  ///< By kind.
  std::vector<int> kind_of;      ///< By rank.

  auto fields() { return std::tie(first_ranks, kind_of); }
};

Kinds sort_into_kinds(const std::vector<std::string>& by_rank) {
  Kinds kinds;
  kinds.kind_of.reserve(by_rank.size());
  std::unordered_map<std::string_view, int> known;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    const auto [kind, fresh] = known.try_emplace(by_rank[rank], static_cast<int>(known.size()));
    if (fresh) kinds.first_ranks.push_back(rank);
    kinds.kind_of.push_back(kind->second);
  }
  return kinds;
}

Answers gather_distinct(Job& job, std::string mine) {
  auto [speakers, text_of] = from_wire<Kinds>(job.reduce(
      to_wire(hash_bytes(mine)),
      [](const std::vector<std::string>& hashes) { return to_wire(sort_into_kinds(hashes)); }));
  Answers answers{{}, std::move(speakers), std::move(text_of)};
  const bool speaks = std::ranges::binary_search(answers.speakers, job.rank());
  answers.texts = from_wire<std::vector<std::string>>(
      job.reduce(speaks ? std::move(mine) : "", [&](std::vector<std::string> by_rank) {
        return to_wire(
            transformed(answers.speakers, [&](int rank) { return std::move(by_rank[rank]); }));
      }));
  return answers;
}

/// What rank 0 makes of the ranks' paths.
struct Sites {
  std::string path;  ///< Its own.
  Kinds kinds;

  /// The first rank with another path, where either is an address; 0 if there is none.
  int odd_rank = 0;
  std::string odd_path;

  auto fields() { return std::tie(path, kinds, odd_rank, odd_path); }
};

std::string find_sites(const std::vector<std::string>& by_rank) {
  Sites sites{from_wire<std::string>(by_rank.front()), sort_into_kinds(by_rank)};
  for (const int rank : sites.kinds.first_ranks) {
    auto theirs = from_wire<std::string>(by_rank[rank]);
    if (theirs == sites.path || !(is_address(theirs) || is_address(sites.path))) continue;
    sites.odd_rank = rank;
    sites.odd_path = std::move(theirs);
    break;
  }
  return to_wire(sites);
}

/// A file that a site finds.
struct Sighting {
  std::size_t file = 0;
  Stamp stamp;

  auto fields() { return std::tie(file, stamp); }
};

/// One rank's share of its site's probing: the files `first`, `first + step` and so on.
struct Probing {
  std::size_t first = 0;
  std::size_t step = 1;
  std::vector<Access> accesses;

  auto fields() { return std::tie(first, step, accesses); }
};

}  // namespace

/// Sites that find the same stamp share one copy of a file.
struct JobStorage::FileCopy {
  Stamp stamp;
  int parser = 0;  ///< The rank that reads its header.
  std::vector<int> groups;
};

/// Who finds which of some files. A group is the ranks of all the sites that find the same.
struct JobStorage::Survey {
  std::vector<std::vector<int>> groups;
  int own_group = 0;
  std::vector<std::vector<FileCopy>> copies;  ///< By file.
  std::vector<std::string> why_missing;       ///< By file, at this site; only its leader knows.

  int first_rank(const FileCopy& copy) const { return groups[copy.groups.front()].front(); }
};

JobStorage::JobStorage(Job& job, std::string own_path) : job_(job), own_path_(std::move(own_path)) {
  // Containers on one host may each have their own mounts.
  std::error_code ignored;
  const std::string mounts = std::filesystem::read_symlink("/proc/self/ns/mnt", ignored);
  const std::string absolute = std::filesystem::absolute(own_path_, ignored);
  const auto [path, kinds, odd_rank, odd_path] = from_wire<Sites>(job.reduce(
      to_wire(own_path_, hash_bytes(to_wire(job.host(job.rank()), mounts, absolute))), find_sites));
  if (odd_rank != 0) {
    throw refusal(job.describe(0), " was given ", in_quotes(path), ", and ", job.describe(odd_rank),
                  ' ', in_quotes(odd_path), "; give every rank the same address");
  }
  path_ = path;
  sites_.resize(kinds.first_ranks.size());
  for (int rank = 0; rank < job.size(); ++rank) sites_[kinds.kind_of[rank]].push_back(rank);
  site_ = kinds.kind_of[job.rank()];
}

std::string JobStorage::local_path(const std::string& path) const {
  if (own_path_ == path_) return path;
  for (const auto& [theirs, ours] :
       {std::pair(path_, own_path_), {folder_of(path_), folder_of(own_path_)}}) {
    if (path == theirs) return ours;
    const std::string folder = path_join(theirs, "");
    if (path.starts_with(folder)) return path_join(ours, path.substr(folder.size()));
  }
  return path;
}

Entry JobStorage::look_locally(const std::string& path) {
  const Answers answers =
      gather_distinct(job_, leads_site() ? to_wire(LocalStorage().look(local_path(path))) : "");
  auto merged = from_wire<Entry>(answers.texts.front());
  using Names = std::set<std::string, decltype(&natural_less)>;
  Names files(natural_less);
  Names folders(natural_less);
  for (std::size_t text = 0; text < answers.texts.size(); ++text) {
    if (answers.texts[text].empty()) continue;
    Entry& entry = merged.parts.emplace_back(from_wire<Entry>(answers.texts[text]));
    entry.seen_by = job_.describe(answers.speakers[text]);
    merged.kind = std::max(merged.kind, entry.kind);
    files.insert(entry.files.begin(), entry.files.end());
    folders.insert(entry.folders.begin(), entry.folders.end());
  }
  if (merged.parts.size() == 1) merged.parts.clear();
  merged.files.assign(files.begin(), files.end());
  merged.folders.assign(folders.begin(), folders.end());
  return merged;
}

std::vector<std::string> JobStorage::ask_server(const std::string& path, std::size_t count,
                                                const Answer& answer) {
  const auto rank = static_cast<std::size_t>(job_.rank());
  const auto ranks = static_cast<std::size_t>(job_.size());
  std::vector<std::string> own((count + ranks - 1 - rank) / ranks);
  const auto store = store_of(path);
  const std::string work = "fetching " + printable(count == 1 ? path : folder_of(path));
  int64_t fetched = store->bytes_fetched();
  run_on_threads(
      own.size(), kQuestionsAtOnce, [&](std::size_t i) { own[i] = answer(rank + i * ranks); },
      [&] {
        const int64_t before = std::exchange(fetched, store->bytes_fetched());
        job_.poll(0, fetched > before, work);
      });
  return from_wire<std::vector<std::string>>(
      job_.reduce(to_wire(own), [&](const std::vector<std::string>& wires) {
        auto by_rank = transformed(wires, from_wire<std::vector<std::string>>);
        std::vector<std::string> answers(count);
        for (std::size_t i = 0; i < count; ++i)
          answers[i] = std::move(by_rank[i % ranks][i / ranks]);
        return to_wire(answers);
      }));
}

JobStorage::Survey JobStorage::survey(const std::vector<std::string>& paths) {
  Survey found;
  found.why_missing.resize(leads_site() ? paths.size() : 0);
  std::vector<Sighting> own;
  for (std::size_t file = 0; file < found.why_missing.size(); ++file) {
    try {
      const std::string path = local_path(paths[file]);
      own.push_back({file, store_of(path)->stamp_of(path)});
    } catch (const Error& error) {
      found.why_missing[file] = error.what();
    }
    job_.poll(0, true, "looking for files");
  }
  const Answers answers = gather_distinct(job_, to_wire(own));
  found.groups.resize(answers.texts.size());
  for (const std::vector<int>& ranks : sites_)
    std::ranges::copy(ranks, std::back_inserter(found.groups[answers.text_of[ranks.front()]]));
  found.own_group = answers.text_of[sites_[site_].front()];

  found.copies.resize(paths.size());
  std::map<std::pair<std::size_t, Stamp>, std::size_t> copy_of;
  for (int group = 0; group < std::ssize(found.groups); ++group) {
    const std::vector<int>& ranks = found.groups[group];
    for (const auto& [file, stamp] : from_wire<std::vector<Sighting>>(answers.texts[group])) {
      std::vector<FileCopy>& copies = found.copies[file];
      const auto [copy, fresh] = copy_of.try_emplace({file, stamp}, copies.size());
      if (fresh) copies.push_back({stamp, ranks[file % ranks.size()]});
      copies[copy->second].groups.push_back(group);
    }
  }
  return found;
}

Location JobStorage::location_of(const std::string& path, const Survey& found,
                                 std::size_t file) const {
  Location location{local_path(path)};
  std::vector<int> groups;
  int64_t readers = 0;
  for (const FileCopy& copy : found.copies[file]) {
    for (const int group : copy.groups) {
      if (group == found.own_group) location.stamp = copy.stamp;
      groups.push_back(group);
      readers += std::ssize(found.groups[group]);
    }
  }
  if (readers == job_.size()) return location;
  for (const int group : groups)
    std::ranges::copy(found.groups[group], std::back_inserter(location.readers));
  std::ranges::sort(location.readers);
  return location;
}

bool JobStorage::sees(const std::string& path) const {
  const std::vector<int>& readers = locate(path).readers;
  return readers.empty() || std::ranges::binary_search(readers, job_.rank());
}

std::vector<Parsed> JobStorage::parse_locally(const std::vector<std::string>& paths,
                                              const Parser& parser) {
  const Survey found = survey(paths);
  std::vector<Reading> own;
  for (std::size_t file = 0; file < paths.size(); ++file) {
    if (!is_located(paths[file])) remember(paths[file], location_of(paths[file], found, file));
    const std::vector<FileCopy>& copies = found.copies[file];
    if (std::ranges::count(copies, job_.rank(), &FileCopy::parser) == 0) continue;
    own.push_back(read_copy(local_path(paths[file]), parser, copies.size() > 1));
    if (copies.front().parser != job_.rank()) own.back().parsed.result.clear();
    job_.poll(0, true, "reading headers");
  }
  return from_wire<std::vector<Parsed>>(job_.reduce(
      to_wire(own),
      [&](const std::vector<std::string>& by_rank) { return combine_readings(found, by_rank); }));
}

/// On rank 0: each file's first copy counts, once all the others are found to be like it.
std::string JobStorage::combine_readings(const Survey& found,
                                         const std::vector<std::string>& by_rank) const {
  auto readings = transformed(by_rank, from_wire<std::vector<Reading>>);
  std::vector<std::size_t> taken(by_rank.size(), 0);
  std::vector<Parsed> all(found.copies.size());
  const auto holder = [&](const FileCopy& copy) { return job_.describe(found.first_rank(copy)); };
  for (std::size_t file = 0; file < all.size(); ++file) {
    const std::vector<FileCopy>& copies = found.copies[file];
    Parsed& parsed = all[file];
    if (copies.empty()) {
      parsed.error =
          found.why_missing[file] + (sites_.size() > 1 ? " (no host of the job has it)" : "");
    }
    std::uint64_t fingerprint = 0;
    for (const FileCopy& copy : copies) {
      Reading& reading = readings[copy.parser][taken[copy.parser]++];
      if (!parsed.error.empty()) continue;
      if (!reading.parsed.error.empty()) {
        const bool shared = copies.size() == 1 && found.groups[copy.groups.front()].size() ==
                                                      static_cast<std::size_t>(job_.size());
        parsed.error = (shared ? "" : "the copy of " + holder(copy) + " ") + reading.parsed.error;
      } else if (&copy == &copies.front()) {
        parsed = std::move(reading.parsed);
        fingerprint = reading.fingerprint;
      } else if (reading.fingerprint != fingerprint) {
        parsed.error = cat("differs between ", holder(copies.front()), " and ", holder(copy),
                           "; copy the same revision to every host");
      }
    }
  }
  return to_wire(all);
}

std::vector<JobStorage::Probed> JobStorage::probe(const std::vector<std::string>& paths) {
  // The ranks of a site share its page cache, and so share out the probing.
  const std::vector<int>& site = sites_[site_];
  Probing own{static_cast<std::size_t>(std::ranges::find(site, job_.rank()) - site.begin()),
              site.size()};
  for (std::size_t file = own.first; file < paths.size(); file += own.step) {
    const std::string& path = locate(paths[file]).path;
    const auto probe_file = [&] {
      return is_address(path) ? Access::remote : open_file(path)->best_access();
    };
    own.accesses.push_back(sees(paths[file]) ? within(printable(path), probe_file)
                                             : Access::cached);
    job_.poll(0, true, "probing the storage");
  }
  const Answers answers = gather_distinct(job_, to_wire(own));
  std::vector<bool> from_this_site(answers.texts.size());
  for (const int rank : site) from_this_site[answers.text_of[rank]] = true;
  std::vector<Probed> all(paths.size());
  for (std::size_t text = 0; text < answers.texts.size(); ++text) {
    const auto probing = from_wire<Probing>(answers.texts[text]);
    for (std::size_t i = 0; i < probing.accesses.size(); ++i) {
      Probed& probed = all[probing.first + i * probing.step];
      if (from_this_site[text]) probed.access = probing.accesses[i];
      probed.cached_everywhere &= probing.accesses[i] == Access::cached;
    }
  }
  return all;
}

}  // namespace tpload
