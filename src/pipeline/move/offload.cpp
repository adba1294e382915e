#include "pipeline/move/offload.h"

#include <filesystem>
#include <mutex>

#include "core/errors.h"
#include "store/local/output_file.h"

namespace tpload {
namespace {

constexpr const char* kOffloadIndex = "index.json";

void require_done(const std::error_code& error, const std::string& path) {
  if (error) throw failure(printable(path), ": cannot write: ", error.message());
}

SortedJson earlier_index(const std::string& path) {
  LocalStorage storage;
  if (storage.look(path).kind == Entry::Kind::missing) return SortedJson::object();
  try {
    SortedJson index = parse_json(storage.read_text(path));
    for (const auto& [name, entry] : JsonField(index).members()) entry.at("dtype");
    return index;
  } catch (const Error& error) {
    throw refusal(printable(path), ": is no offload index (", error.what(),
                  "); choose another --offload-dir");
  }
}

/// A tie's other names share the file, where the file system allows it.
void add_name(const std::string& file, const std::string& other) {
  std::error_code error;
  std::filesystem::remove(other, error);
  std::filesystem::create_hard_link(file, other, error);
  if (error) std::filesystem::copy_file(file, other, error);
  require_done(error, other);
}

/// A tensor's file, which several threads fill. It is open only from its first band to its last,
/// since a batch may hold more tensors than a process may open files.
class TensorFile {
 public:
  /// `paths` has one for each of the tensor's names.
  TensorFile(std::vector<std::string> paths, const View& whole)
      : paths_(std::move(paths)), whole_(whole), bytes_left_(whole.bytes()) {
    if (whole.bytes() == 0) finish();
  }

  void write(const Memory& band) {
    file().write(whole_.narrowed(band.view.box).offset, band.data(), band.view.bytes());
    // NOLINTNEXTLINE(bugprone-assignment-in-if-condition): one atomic step, so one thread finishes.
    if ((bytes_left_ -= band.view.bytes()) == 0) finish();
  }

 private:
  OutputFile& file() {
    const std::lock_guard lock(mutex_);
    if (file_) return *file_;
    const auto delay = delay_removal_of_drafts();
    return file_.emplace(paths_.front());
  }

  void finish() {
    file().finish();
    const auto delay = delay_removal_of_drafts();
    for (std::size_t i = 1; i < paths_.size(); ++i) add_name(paths_.front(), paths_[i]);
  }

  std::vector<std::string> paths_;
  View whole_;
  std::atomic<int64_t> bytes_left_;
  std::mutex mutex_;
  std::optional<OutputFile> file_;
};

}  // namespace

OffloadFolder::OffloadFolder(const std::string& root, Mover& mover, const Checkpoint& checkpoint,
                             const Placement& placement)
    : path_(mover.job().size() == 1 ? root : path_join(root, cat("rank-", mover.job().rank()))),
      mover_(mover),
      checkpoint_(checkpoint),
      placement_(placement) {
  for (std::size_t i = 0; i < placement.tensors.size(); ++i) {
    if (placement.home(mover.job().rank(), i) == Home::disk()) unlisted_.push_back(i);
  }
  if (unlisted_.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(path_, error);
  if (error) throw refusal("--offload-dir ", printable(path_), ": ", error.message());
  index_ = earlier_index(path_join(path_, kOffloadIndex));
  for (const std::size_t tensor : unlisted_) {
    for (const std::string& name : placement.tensors[tensor].names_on_disk) index_.erase(name);
  }
  const auto delay = delay_removal_of_drafts();
  write_index();
  sync_folder(path_);
  for (const std::size_t tensor : unlisted_) {
    for (std::string& file : files_of(tensor)) drafts_.emplace_back(std::move(file));
  }
}

OffloadFolder::~OffloadFolder() {
  std::error_code ignored;
  for (const std::size_t tensor : unlisted_) {
    for (const std::string& file : files_of(tensor)) std::filesystem::remove(file, ignored);
  }
}

void OffloadFolder::fill() {
  if (unlisted_.empty()) return;
  BandStream stream(mover_, BandStream::Turns::alone, "writing to its offload folder");
  for (const std::size_t tensor : unlisted_) add_tensor(stream, tensor);
  stream.finish();
  for (const std::size_t tensor : unlisted_) {
    const PlacedTensor& placed = placement_.tensors[tensor];
    const Dims& shape = placement_.shape(mover_.job().rank(), tensor);
    for (const std::string& name : placed.names_on_disk) {
      index_[name] = {{"dtype", info(placed.dtype).name},
                      {"shape", std::vector(shape.begin(), shape.end())}};
    }
  }
  const auto delay = delay_removal_of_drafts();
  write_index();
  unlisted_.clear();
  drafts_.clear();
  sync_folder(path_);
}

void OffloadFolder::add_tensor(BandStream& stream, std::size_t tensor) const {
  const int rank = mover_.job().rank();
  const PlacedTensor& placed = placement_.tensors[tensor];
  const auto file = std::make_shared<TensorFile>(files_of(tensor), placement_.view(rank, tensor));
  stream.add_slice({&mover_, &checkpoint_.tensors[placed.stored], placed.dtype}, *placed.slicing,
                   placement_.mesh.tp_index_of(rank),
                   [file](std::span<const Memory> bands) { file->write(bands[0]); });
}

/// `place` has refused the names that could lead out of the folder.
std::vector<std::string> OffloadFolder::files_of(std::size_t tensor) const {
  std::vector<std::string> files = placement_.tensors[tensor].names_on_disk;
  for (std::string& file : files) file = path_join(path_, file.append(".dat"));
  return files;
}

void OffloadFolder::write_index() const {
  const std::string index = path_join(path_, kOffloadIndex);
  const std::string draft = index + ".unfinished";
  const Draft listed(draft);
  std::error_code error;
  try {
    write_synced(draft, index_.dump(2, ' ', false, SortedJson::error_handler_t::replace) + '\n');
    std::filesystem::rename(draft, index, error);
    require_done(error, index);
  } catch (const Error&) {
    std::filesystem::remove(draft, error);
    throw;
  }
}

}  // namespace tpload
