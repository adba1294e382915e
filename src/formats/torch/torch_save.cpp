#include "formats/torch/torch_save.h"

#include <map>

#include "formats/torch/zip.h"

namespace tpload {
namespace {

constexpr std::string_view kZipMagic = "PK\x03\x04";

/// The pickled number that opens the form older than torch 1.6.
constexpr std::string_view kPlainMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::string_view kPlainMagicOfProtocol1 = "L119547037146038801333356L\n";

Error big_endian() {
  return failure("was saved on a big-endian machine; load it with torch and save it again");
}

Error missing_storage(std::string_view key) {
  return failure("its storage ", in_quotes(key), " is not in the file; copy or download it again");
}

void read_zip_form(const File& file, Range extent, const SavedVisitor& visit) {
  const ZipArchive zip(file, extent);
  constexpr std::string_view kPickleName = "data.pkl";
  const auto pickle_name = zip.name_ending(cat('/', kPickleName));
  if (!pickle_name) throw failure("is a zip without data.pkl, so not from torch.save; unpack it");
  const std::string top = pickle_name->substr(0, pickle_name->size() - kPickleName.size());
  if (const auto order = zip.find(top + "byteorder")) {
    if (order->size() > 16 || file.read(*order) != "little") throw big_endian();
  }
  const Range where = zip.find(*pickle_name).value();
  if (where.size() > Pickle::kLongest) throw overlong_pickle();
  const std::string bytes = file.read(where);
  ByteCursor cursor(bytes, "pickle");
  const Pickle pickle(cursor);

  std::map<std::string_view, Range> located;
  visit(pickle.root(), [&](std::string_view key) {
    auto [known, fresh] = located.try_emplace(key);
    if (fresh) {
      const auto range = zip.find(top + "data/" + std::string(key));
      if (!range) throw missing_storage(key);
      known->second = *range;
    }
    return known->second;
  });
}

/// Five pickles, then each storage: its element count and its data. `head` must hold the pickles.
void read_plain_form(const File& file, Range extent, std::string_view head,
                     const SavedVisitor& visit) {
  ByteCursor cursor(head, "pickle");
  constexpr int64_t kFewValues = 1000;
  const Pickle magic(cursor, kFewValues);
  const Pickle version(cursor, kFewValues);
  const Pickle system(cursor, kFewValues);
  const Pickle object(cursor);
  const Pickle keys(cursor, kMostTensorsInFile);
  if (system.root().at("little_endian").count() == 0) throw big_endian();

  std::map<std::string_view, StorageId> storages;
  for (const PyValue& value : object.values()) {
    if (const auto id = storage_id(value)) storages.emplace(id->key, *id);
  }
  std::map<std::string_view, Range> located;
  int64_t end = extent.begin + std::ssize(head) - std::ssize(cursor.rest());
  for (const PyValue* key : keys.root().items) {
    const auto id = storages.find(key->string());
    if (id == storages.end()) throw missing_storage(key->string());
    const int64_t begin = end + int64_t{sizeof(int64_t)};
    end = checked_add(begin, id->second.bytes);
    if (!located.try_emplace(id->first, Range{begin, end}).second) {
      throw damaged_pickle(cat("lists the storage ", in_quotes(id->first), " twice"));
    }
  }
  if (end != extent.end) {
    throw failure(end > extent.end ? "is cut short" : "is too long", ": its storages need ", end,
                  " bytes, and it has ", file.size(), "; copy or download it again");
  }
  visit(object.root(), [&](std::string_view key) {
    if (!located.contains(key)) throw missing_storage(key);
    return located.at(key);
  });
}

/// Away from its folders, such a file would pass for a whole model: its stage's layers count from
/// 0.
void reject_megatron_part(const PyValue& saved) {
  const PyValue* args = saved.find("args");
  if (args == nullptr || saved.find("checkpoint_version") == nullptr) return;
  for (const char* kind : {"tensor", "pipeline", "expert"}) {
    const PyValue* size = args->find(cat(kind, "_model_parallel_size"));
    if (size == nullptr || size->real() <= 1) continue;
    throw failure("is one rank's part of a Megatron checkpoint; pass the folder that holds all ",
                  "the mp_rank folders");
  }
}

}  // namespace

bool looks_like_torch_save(std::string_view start) {
  return start.starts_with(kZipMagic) || start.starts_with(kPlainMagicOfProtocol1) ||
         (start.starts_with('\x80') && start.find(kPlainMagic) != std::string_view::npos);
}

void visit_torch_save(const File& file, Range extent, const SavedVisitor& visit) {
  const auto head = [&](int64_t bytes) {
    return file.read({extent.begin, std::min(extent.end, extent.begin + bytes)});
  };
  const std::string start = head(64);
  if (start.starts_with(kZipMagic)) return read_zip_form(file, extent, visit);
  if (!looks_like_torch_save(start)) {
    throw failure("is not from torch.save: it starts with ", in_quotes(start.substr(0, 16)),
                  "; copy or download it again");
  }
  // Only parsing the pickles tells where they end.
  for (int64_t reach = kMiB;; reach *= 8) {
    try {
      return read_plain_form(file, extent, head(reach), visit);
    } catch (const ByteCursor::Exhausted&) {
      if (reach >= extent.size()) throw;
      if (reach >= Pickle::kLongest) throw overlong_pickle();
    }
  }
}

FileContents read_torch_save(const File& file, Range extent) {
  FileContents contents;
  visit_torch_save(file, extent, [&](const PyValue& saved, const StorageFinder& find_storage) {
    reject_megatron_part(saved);
    contents = read_state_dict(saved, find_storage);
  });
  return contents;
}

}  // namespace tpload
