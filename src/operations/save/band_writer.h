#pragma once

#include "operations/save/output_folder.h"
#include "operations/save/weight_file.h"
#include "pipeline/check/tensor_digests.h"

namespace tpload {

/// Fills some files of a folder at once. It reads each tensor once, in bands, and cuts every band
/// into the files' parts.
class BandWriter {
 public:
  /// Creates the files. `digests` may be null; it gets the shares whose first holder is among them.
  BandWriter(Mover& mover, const Checkpoint& checkpoint, const Placement& placement,
             std::span<const PlannedFile> planned, OutputFolder& folder, TensorDigests* digests);

  /// Returns once the files are on the disk, and adds their records.
  void write(std::vector<Manifest::RankFile>& records);

 private:
  /// A rank's tensor in one of the files.
  struct Spot {
    int rank = 0;
    WeightFile* file = nullptr;
    std::size_t entry = 0;
  };

  std::vector<Box> boxes_to_read(std::size_t tensor) const;
  void add_digests(std::size_t tensor, const Memory& band) const;
  void write_band(std::size_t tensor, const Spot& spot, const Memory& band) const;

  Mover& mover_;
  const Checkpoint& checkpoint_;
  const Placement& placement_;
  TensorDigests* digests_;
  std::deque<WeightFile> files_;
  std::map<std::size_t, std::vector<Spot>> spots_;  ///< By tensor.
};

}  // namespace tpload
