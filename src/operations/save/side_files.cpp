#include "operations/save/side_files.h"

#include "formats/weight_sets.h"
#include "job/job_storage.h"
#include "store/local/output_file.h"

namespace tpload {

void write_side_files(Job& job, const Checkpoint& checkpoint, const std::vector<TextFile>& own,
                      OutputFolder& folder) {
  // They come through the job's storage, since only another host may have them.
  JobStorage storage(job, checkpoint.folder);
  for (const std::string& name : storage.look(checkpoint.folder).files) {
    if (!travels_with_weights(name) || std::ranges::count(own, name, &TextFile::name) > 0) continue;
    const std::string text =
        storage.parse(path_join(checkpoint.folder, name), [](const File& file) {
          return file.read({0, file.size()});
        });
    if (job.rank() == 0) write_synced(folder.add_file(name), text);
  }
  if (job.rank() != 0) return;
  for (const auto& [name, text] : own) write_synced(folder.add_file(name), text);
}

}  // namespace tpload
