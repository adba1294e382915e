#include "job/job_storage.h"

#include <filesystem>

#include "core/errors.h"
#include "core/wire.h"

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
    const File file(path);
    reading.parsed = {"", file.size(), parser(file)};
    if (compared) reading.fingerprint = fingerprint_of(file, reading.parsed.result);
  } catch (const Error& error) {
    reading.parsed.error = error.what();
  }
  return reading;
}

void merge_names(std::vector<std::string>& all, const std::vector<std::string>& more) {
  std::vector<std::string> merged;
  std::set_union(all.begin(), all.end(), more.begin(), more.end(), std::back_inserter(merged),
                 natural_less);
  all = std::move(merged);
}

}  // namespace

/// A file as one site finds it.
struct JobStorage::Sighting {
  std::string error;
  Stamp stamp;

  auto fields() { return std::tie(error, stamp); }
};

/// Sites that find the same stamp share one copy of a file.
struct JobStorage::Copy {
  Stamp stamp;
  std::vector<int> ranks;
  int parser = 0;
};

JobStorage::JobStorage(Job& job, std::string own_path) : job_(job), own_path_(std::move(own_path)) {
  // Containers on one host may each have their own mounts.
  std::error_code ignored;
  const std::string mounts = std::filesystem::read_symlink("/proc/self/ns/mnt", ignored);
  const std::string absolute = std::filesystem::absolute(own_path_, ignored);
  const auto all = job.all_gather(
      to_wire(own_path_, hash_bytes(to_wire(job.host(job.rank()), mounts, absolute))));
  path_ = from_wire<std::string>(all.front());
  std::map<std::string, std::size_t> site_of;
  for (int rank = 0; rank < job.size(); ++rank) {
    const std::size_t site = site_of.emplace(all[rank], sites_.size()).first->second;
    if (site == sites_.size()) sites_.emplace_back();
    sites_[site].push_back(rank);
    if (rank == job.rank()) site_ = site;
  }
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

Entry JobStorage::look(const std::string& path) {
  const std::string own = leads_site() ? to_wire(LocalStorage().look(local_path(path))) : "";
  return from_wire<Entry>(job_.reduce(own, [&](const std::vector<std::string>& by_rank) {
    auto merged = from_wire<Entry>(by_rank.front());
    for (const std::vector<int>& ranks : sites_) {
      const auto entry = from_wire<Entry>(by_rank[ranks.front()]);
      merged.kind = std::max(merged.kind, entry.kind);
      merge_names(merged.files, entry.files);
      merge_names(merged.folders, entry.folders);
    }
    return to_wire(merged);
  }));
}

std::vector<std::vector<JobStorage::Sighting>> JobStorage::sight(
    const std::vector<std::string>& paths) {
  std::vector<Sighting> own(leads_site() ? paths.size() : 0);
  for (std::size_t file = 0; file < own.size(); ++file) {
    try {
      own[file].stamp = stamp_of(local_path(paths[file]));
    } catch (const Error& error) {
      own[file].error = error.what();
    }
  }
  const std::vector<std::string> by_rank = job_.all_gather(to_wire(own));
  std::vector<std::vector<Sighting>> by_site;
  by_site.reserve(sites_.size());
  for (const auto& ranks : sites_)
    by_site.push_back(from_wire<std::vector<Sighting>>(by_rank[ranks.front()]));
  return by_site;
}

std::vector<JobStorage::Copy> JobStorage::find_copies(
    const std::vector<std::vector<Sighting>>& by_site, std::size_t file) const {
  std::vector<Copy> copies;
  for (std::size_t site = 0; site < sites_.size(); ++site) {
    const Sighting& seen = by_site[site][file];
    if (!seen.error.empty()) continue;
    auto copy = std::ranges::find(copies, seen.stamp, &Copy::stamp);
    if (copy == copies.end()) copy = copies.insert(copy, {seen.stamp});
    copy->ranks.insert(copy->ranks.end(), sites_[site].begin(), sites_[site].end());
  }
  for (Copy& copy : copies) copy.parser = copy.ranks[file % copy.ranks.size()];
  return copies;
}

void JobStorage::remember(const std::string& path, const std::vector<Copy>& copies) {
  Location& location = locations_[path] = {local_path(path)};
  for (const Copy& copy : copies) {
    if (std::ranges::count(copy.ranks, job_.rank()) > 0) location.stamp = copy.stamp;
    location.readers.insert(location.readers.end(), copy.ranks.begin(), copy.ranks.end());
  }
  if (std::ssize(location.readers) == job_.size()) location.readers = std::vector<int>();
  std::ranges::sort(location.readers);
}

std::vector<Parsed> JobStorage::parse_each(const std::vector<std::string>& paths,
                                           const Parser& parser) {
  const auto by_site = sight(paths);
  std::vector<std::vector<Copy>> copies;
  std::vector<Reading> own;
  for (std::size_t file = 0; file < paths.size(); ++file) {
    const std::vector<Copy>& found = copies.emplace_back(find_copies(by_site, file));
    remember(paths[file], found);
    if (std::ranges::count(found, job_.rank(), &Copy::parser) == 0) continue;
    own.push_back(read_copy(local_path(paths[file]), parser, found.size() > 1));
    if (found.front().parser != job_.rank()) own.back().parsed.result.clear();
    job_.poll(0, true, "reading headers");
  }

  const auto combine = [&](const std::vector<std::string>& by_rank) {
    std::vector<std::vector<Reading>> readings;
    readings.reserve(by_rank.size());
    for (const std::string& bytes : by_rank)
      readings.push_back(from_wire<std::vector<Reading>>(bytes));
    std::vector<std::size_t> taken(by_rank.size(), 0);
    std::vector<Parsed> all(paths.size());
    for (std::size_t file = 0; file < paths.size(); ++file) {
      Parsed& parsed = all[file];
      if (copies[file].empty()) {
        parsed.error =
            by_site[0][file].error + (sites_.size() > 1 ? " (no host of the job has it)" : "");
      }
      std::uint64_t fingerprint = 0;
      for (const Copy& copy : copies[file]) {
        Reading& reading = readings[copy.parser][taken[copy.parser]++];
        const std::string holder = job_.describe(copy.ranks.front());
        if (!parsed.error.empty()) continue;
        if (!reading.parsed.error.empty()) {
          parsed.error =
              (copies[file].size() > 1 ? "the copy of " + holder + " " : "") + reading.parsed.error;
        } else if (&copy == &copies[file].front()) {
          parsed = std::move(reading.parsed);
          fingerprint = reading.fingerprint;
        } else if (reading.fingerprint != fingerprint) {
          parsed.error = cat("differs between ", job_.describe(copies[file].front().ranks.front()),
                             " and ", holder, "; copy the same revision to every host");
        }
      }
    }
    return to_wire(all);
  };
  return from_wire<std::vector<Parsed>>(job_.reduce(to_wire(own), combine));
}

std::vector<JobStorage::Probed> JobStorage::probe(const std::vector<std::string>& paths) {
  // The ranks of a site share its page cache, and so share out the probing.
  const auto prober = [](const std::vector<int>& ranks, std::size_t file) {
    return ranks[file % ranks.size()];
  };
  std::string own;
  for (std::size_t file = 0; file < paths.size(); ++file) {
    if (prober(sites_[site_], file) != job_.rank()) continue;
    const Location& location = locations_.at(paths[file]);
    const bool visible =
        location.readers.empty() || std::ranges::binary_search(location.readers, job_.rank());
    const auto probe_file = [&] { return probe_access(File(location.path)); };
    own.push_back(
        static_cast<char>(visible ? within(printable(location.path), probe_file) : Access::cached));
  }
  const std::vector<std::string> by_rank = job_.all_gather(own);
  std::vector<Probed> all(paths.size());
  for (std::size_t site = 0; site < sites_.size(); ++site) {
    for (std::size_t file = 0; file < paths.size(); ++file) {
      const auto access =
          static_cast<Access>(by_rank[prober(sites_[site], file)][file / sites_[site].size()]);
      if (site == site_) all[file].access = access;
      all[file].cached_everywhere &= access == Access::cached;
    }
  }
  return all;
}

}  // namespace tpload
