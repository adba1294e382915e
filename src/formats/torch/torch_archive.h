#pragma once

#include <atomic>
#include <deque>

#include "formats/file_contents.h"
#include "store/local/output_file.h"

namespace tpload {

/// A further name for one of a file's tensors, which then share a storage.
struct Alias {
  std::string name;
  std::size_t tensor = 0;
};

/// The data.pkl that `torch.save` writes for a flat dict. A tensor's storage has its index as key.
std::string pickled_dict(const std::vector<FileTensor>& tensors, const std::vector<Alias>& aliases);

/// The zip that `torch.save` makes of a flat dict of tensors, around data that the caller writes.
class TorchArchive {
 public:
  /// Lays out the file: sets the offsets of the tensors' views, which are dense.
  TorchArchive(std::vector<FileTensor>& tensors, const std::vector<Alias>& aliases);

  /// Must see each byte of data that is not zero, once and in any order. Any thread may call it.
  void note_data(std::size_t tensor, int64_t file_offset, const std::byte* data, int64_t bytes);

  /// Writes all but the tensors' data, once that has been noted.
  void write_frame(OutputFile& file) const;

 private:
  struct Record {
    std::string name;
    std::string text;  ///< Empty for a tensor.
    int64_t size = 0;
    int64_t header_offset = 0;
    int64_t data_offset = 0;
    std::atomic<std::uint32_t> crc = 0;
  };

  Record& add_record(const std::string& name, int64_t size);
  void add_text(const std::string& name, std::string text);
  static std::string shared_header_fields(const Record& record);
  static std::string local_header(const Record& record);
  static std::string central_header(const Record& record);

  std::deque<Record> records_;
  std::size_t first_tensor_ = 0;
  int64_t end_ = 0;
};

}  // namespace tpload
