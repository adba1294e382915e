#include "operations/save/file_plan.h"

#include "formats/saved/manifest.h"

namespace tpload {

std::vector<PlannedFile> plan_parts(const Placement& placement, int rank, int64_t limit) {
  std::vector<PlannedFile> parts{{"", rank}};
  int64_t part_bytes = 0;
  for (std::size_t i = 0; i < placement.tensors.size(); ++i) {
    if (!placement.holds(rank, i)) continue;
    const int64_t bytes = checked_bytes(placement.shape(rank, i), placement.tensors[i].dtype);
    if (part_bytes > 0 && bytes > limit - part_bytes) {
      parts.push_back({"", rank});
      part_bytes = 0;
    }
    parts.back().tensors.push_back(i);
    part_bytes += bytes;
  }
  return parts;
}

std::vector<PlannedFile> plan_saved_files(const Placement& placement, int rank) {
  std::vector<PlannedFile> parts = plan_parts(placement, rank, 5 * kGiB);
  for (int part = 0; part < std::ssize(parts); ++part) {
    parts[part].name = rank_file_name(rank, part);
    parts[part].saved_part = part;
  }
  return parts;
}

}  // namespace tpload
