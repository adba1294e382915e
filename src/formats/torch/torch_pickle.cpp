#include <map>

#include "core/text.h"
#include "formats/torch/state_dict.h"
#include "formats/torch/torch_archive.h"

namespace tpload {
namespace {

// Pickle protocol 2, with only what `torch.load(weights_only=True)` accepts.

std::string pickled_text(const std::string& text) {
  return 'X' + packed({{4, text.size()}}) + text;
}

std::string pickled_count(int64_t count) {
  return count <= INT32_MAX ? 'J' + packed({{4, count}}) : '\x8a' + packed({{1, 8}, {8, count}});
}

std::string pickled_global(std::string_view module, std::string_view name) {
  return cat('c', module, '\n', name, '\n');
}

std::string pickled_tuple(const std::string& items) { return '(' + items + 't'; }

std::string pickled_dims(const Dims& dims) {
  std::string items;
  for (const int64_t value : dims) items += pickled_count(value);
  return pickled_tuple(items);
}

/// Spells an immutable value out once, and refers to it afterwards, as Python's pickler does.
/// Readers limit the classes and values that a pickle may spell out.
class PickleMemo {
 public:
  /// The results must be written in the order of the calls.
  std::string operator()(const std::string& pickled) {
    const auto [known, fresh] = slots_.try_emplace(pickled, slots_.size());
    const std::string slot = packed({{4, known->second}});
    return fresh ? pickled + 'r' + slot : 'j' + slot;
  }

 private:
  std::map<std::string, std::size_t> slots_;
};

std::string pickled_storage(const View& view, std::size_t key, PickleMemo& memo) {
  const std::string_view storage_class = storage_class_of(view.dtype);
  const bool typed = !storage_class.empty();
  std::string id = memo(pickled_text("storage"));
  id += memo(typed ? pickled_global("torch", storage_class)
                   : pickled_global("torch.storage", "UntypedStorage"));
  id += pickled_text(cat(key));
  id += memo(pickled_text("cpu"));
  id += memo(pickled_count(typed ? view.box.elements() : view.bytes()));
  return pickled_tuple(id) + 'Q';
}

std::string pickled_item(const std::string& name, const View& view, std::size_t key,
                         PickleMemo& memo) {
  const bool typed = !storage_class_of(view.dtype).empty();
  const std::string rebuild =
      memo(pickled_global("torch._utils", typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3"));
  std::string arguments = pickled_storage(view, key, memo);
  arguments += memo(pickled_count(0));
  arguments += memo(pickled_dims(view.box.shape));
  arguments += memo(pickled_dims(View::dense(view.box, DType::uint8).strides));
  // No gradient, and an empty dict of hooks.
  arguments += '\x89' + memo(pickled_global("collections", "OrderedDict"));
  arguments += memo(")") + 'R';
  if (!typed) arguments += memo(pickled_global("torch", info(view.dtype).name));
  return pickled_text(name) + rebuild + pickled_tuple(arguments) + "Rs";
}

}  // namespace

std::string pickled_dict(const std::vector<FileTensor>& tensors,
                         const std::vector<Alias>& aliases) {
  std::string pickle = "\x80\x02}";
  PickleMemo memo;
  for (std::size_t i = 0; i < tensors.size(); ++i)
    pickle += pickled_item(tensors[i].name, tensors[i].view, i, memo);
  for (const auto& [name, tensor] : aliases)
    pickle += pickled_item(name, tensors[tensor].view, tensor, memo);
  return pickle + '.';
}

}  // namespace tpload
