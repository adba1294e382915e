#pragma once

#include "job/job.h"
#include "store/source_files.h"

namespace tpload {

/// The files that any rank of a job can see. Ranks with the same view of the file system form a
/// site. A file on shared storage is parsed once in the job; copies on local disks are parsed once
/// each, and must agree.
class JobStorage final : public Storage {
 public:
  /// Collective. `own_path` is the checkpoint as this rank names it.
  JobStorage(Job& job, std::string own_path);

  /// The checkpoint as rank 0 names it. All other paths here are in those terms.
  const std::string& path() const { return path_; }

  /// Whether this rank can see a parsed file.
  bool sees(const std::string& path) const;

  /// How each parsed file is best read: here, and whether it is in memory at every site.
  struct Probed {
    Access access = Access::cached;
    bool cached_everywhere = true;
  };

  /// Collective.
  std::vector<Probed> probe(const std::vector<std::string>& paths);

 private:
  struct FileCopy;
  struct Survey;

  Entry look_locally(const std::string& path) override;
  std::vector<Parsed> parse_locally(const std::vector<std::string>& paths,
                                    const Parser& parser) override;
  std::vector<std::string> ask_server(const std::string& path, std::size_t count,
                                      const Answer& answer) override;

  std::string local_path(const std::string& path) const;
  bool leads_site() const { return sites_[site_].front() == job_.rank(); }
  Survey survey(const std::vector<std::string>& paths);
  Location location_of(const std::string& path, const Survey& found, std::size_t file) const;
  std::string combine_readings(const Survey& found, const std::vector<std::string>& by_rank) const;

  Job& job_;
  std::string own_path_;
  std::string path_;
  std::vector<std::vector<int>> sites_;  ///< Each one's ranks, in order.
  std::size_t site_ = 0;
};

}  // namespace tpload
