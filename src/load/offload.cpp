#include "load/offload.h"

#include <filesystem>

#include "core/errors.h"
#include "io/output_file.h"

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

}  // namespace

OffloadFolder::OffloadFolder(std::string path, Source& source, const Placement& placement,
                             std::vector<std::size_t> tensors)
    : path_(std::move(path)), source_(source), placement_(placement), tensors_(std::move(tensors)) {
  std::error_code error;
  std::filesystem::create_directories(path_, error);
  if (error) throw refusal("--offload-dir ", printable(path_), ": ", error.message());
  index_ = earlier_index(path_join(path_, kOffloadIndex));
  for (const std::size_t tensor : tensors_) {
    for (const std::string& name : placement.tensors[tensor].names_on_disk) index_.erase(name);
  }
  write_index();
}

void OffloadFolder::fill() {
  std::vector<std::byte> buffer(std::min(source_.options().staging / 2, 32 * kMiB));
  for (const std::size_t tensor : tensors_) {
    write_tensor(tensor, buffer);
    const PlacedTensor& placed = placement_.tensors[tensor];
    const Dims& shape = placement_.shape(source_.job().rank(), tensor);
    const std::string& first = placed.names_on_disk.front();
    for (const std::string& name : placed.names_on_disk) {
      if (name != first) add_name(file_of(first), file_of(name));
      index_[name] = {{"dtype", info(placed.dtype).name},
                      {"shape", std::vector(shape.begin(), shape.end())}};
    }
  }
  write_index();
}

void OffloadFolder::write_tensor(std::size_t tensor, std::vector<std::byte>& buffer) {
  const PlacedTensor& placed = placement_.tensors[tensor];
  const View whole =
      View::dense(Box::whole(placement_.shape(source_.job().rank(), tensor)), placed.dtype);
  OutputFile file(file_of(placed.names_on_disk.front()));
  if (whole.bytes() > 0) {
    for_each_window(whole, std::ssize(buffer), [&](const View& window) {
      read_window(tensor, {buffer.data(), View::dense(window.box, placed.dtype)});
      file.write(window.offset, buffer.data(), window.bytes());
    });
  }
  file.finish();
}

/// The window's box is in the coordinates of the rank's own tensor.
void OffloadFolder::read_window(std::size_t tensor, const Memory& window) {
  const Slicing& slicing = *placement_.tensors[tensor].slicing;
  const int tp_index = placement_.mesh.tp_index_of(source_.job().rank());
  if (slicing.padding[tp_index]) std::fill_n(window.base, window.view.bytes(), std::byte{0});
  std::vector<Mover::Wanted> wanted;
  for_each_share_in(slicing, tp_index, window, [&](const Share&, const Memory& part) {
    wanted.push_back({&source_.checkpoint().tensors[tensor], part});
  });
  source_.mover().read(wanted);
}

void OffloadFolder::write_index() const {
  const std::string index = path_join(path_, kOffloadIndex);
  const std::string draft = index + ".unfinished";
  write_synced(draft, index_.dump(2, ' ', false, SortedJson::error_handler_t::replace) + '\n');
  std::error_code error;
  std::filesystem::rename(draft, index, error);
  require_done(error, index);
  sync_folder(path_);
}

}  // namespace tpload
