#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/torch/byte_cursor.h"
#include "store/store.h"

namespace tpload {

/// In a 32-bit field, this says that the value is in the zip64 extra field.
inline constexpr std::uint32_t kSeeZip64 = 0xffffffff;

inline constexpr int64_t kLocalHeaderBytes = 30;  ///< Without the name and the extra fields.

/// Finds where a zip's members lie in the file, which zip libraries do not tell: weights are then
/// read in place.
class ZipArchive {
 public:
  /// The zip fills `extent` of the file, which must outlive this.
  ZipArchive(const File& file, Range extent);

  /// The first member's name that ends so.
  std::optional<std::string> name_ending(std::string_view suffix) const;

  /// A member's bytes in the file, if there is one of that name. Throws if it is compressed,
  /// or overlaps another.
  std::optional<Range> find(const std::string& name) const;

 private:
  struct Member {
    int64_t header_offset = 0;
    int64_t size = 0;
    bool stored_plainly = false;
  };

  /// Offsets count from the start of the zip.
  std::string read(int64_t offset, int64_t bytes) const;
  Range find_directory() const;
  void add_member(ByteCursor& cursor);

  const File& file_;
  Range extent_;
  std::map<std::string, Member> members_;
  std::vector<int64_t> starts_;  ///< Of the members and the directory, in order.
};

}  // namespace tpload
