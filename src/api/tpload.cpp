#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/ScalarType.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <tpload/tpload.h>

#include "backends/mpi/mpi_peers.h"
#include "core/errors.h"
#include "core/lists.h"
#include "device/cast.h"
#include "device/gpu_allocator.h"
#include "operations/load/load.h"
#include "operations/transfer/transfer.h"

namespace tpload {
namespace {

constexpr c10::ScalarType scalar_type(DType dtype) {
  using enum c10::ScalarType;
  // In the order of DType.
  constexpr std::array kTypes{Bool,
                              Byte,
                              Char,
                              UInt16,
                              Short,
                              UInt32,
                              Int,
                              UInt64,
                              Long,
                              Half,
                              BFloat16,
                              Float,
                              Double,
                              ComplexFloat,
                              Float8_e4m3fn,
                              Float8_e4m3fnuz,
                              Float8_e5m2,
                              Float8_e5m2fnuz,
                              Float8_e8m0fnu,
                              Float4_e2m1fn_x2};
  static_assert(kTypes.size() == kDTypes.size());
  return kTypes[static_cast<std::size_t>(dtype)];
}

void round_as_libtorch() {
  const at::Tensor probe = at::scalar_tensor(kFp64RoundingProbe, at::kDouble);
  set_fp64_rounds_once(probe.to(at::kHalf).item<double>() > 1);
}

/// Empty for a process alone.
using Ranks = std::optional<MPI_Comm>;

void run_job(const Ranks& ranks, const Options& options, const std::function<void(Job&)>& work,
             const char* aftermath = "") {
  Job job(ranks ? connect_mpi(*ranks, usable_timeout(options.timeout)) : nullptr, options.timeout,
          {.on_progress = options.on_progress, .aftermath = aftermath});
  job.run([&] {
    round_as_libtorch();
    work(job);
  });
}

class TorchAllocator final : public GpuAllocator {
 public:
  std::optional<std::vector<Allocation>> allocate(int gpu,
                                                  std::span<const TensorType> tensors) override {
    std::vector<Allocation> allocations;
    allocations.reserve(tensors.size());
    try {
      for (const auto& [dtype, shape] : tensors) {
        const at::Tensor tensor =
            at::empty(at::IntArrayRef(shape.begin(), shape.end()),
                      at::TensorOptions(scalar_type(dtype)).device(named(gpu)));
        allocations.push_back({static_cast<std::byte*>(tensor.data_ptr()), tensor});
      }
    } catch (const c10::OutOfMemoryError&) {
      return std::nullopt;
    }
    return allocations;
  }

  Cache cache(int gpu) override {
    at::globalContext().lazyInitDevice(at::kCUDA);
    const auto stats = c10::getDeviceAllocator(at::kCUDA)->getDeviceStats(named(gpu).index());
    constexpr auto kAll = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return {stats.reserved_bytes[kAll].current - stats.allocated_bytes[kAll].current,
            stats.max_split_size <= 0};
  }

  void* current_stream(int gpu) override {
    return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(named(gpu)).native_handle();
  }

 private:
  static at::Device named(int gpu) { return {at::kCUDA, static_cast<at::DeviceIndex>(gpu)}; }
};

Caller cpp_caller() {
  static TorchAllocator allocator;
  return {&allocator};
}

at::Tensor as_tensor(const OwnedTensor& owned) {
  if (const auto* tensor = std::any_cast<at::Tensor>(&owned.allocation.owner)) return *tensor;
  const at::IntArrayRef shape(owned.type.shape.begin(), owned.type.shape.end());
  return at::from_blob(
      owned.allocation.data, shape, [owner = owned.allocation.owner](void*) {},
      at::TensorOptions().dtype(scalar_type(owned.type.dtype)).device(at::kCPU));
}

Dims as_dims(at::IntArrayRef values) {
  Dims dims;
  for (const int64_t value : values) dims.push_back(value);
  return dims;
}

DType as_dtype(c10::ScalarType type) {
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    if (scalar_type(static_cast<DType>(i)) == type) return static_cast<DType>(i);
  }
  throw refusal("no checkpoint holds the dtype ", type);
}

Slot as_slot(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_conj() || tensor.is_neg() ||
      !(tensor.is_cpu() || tensor.is_cuda())) {
    throw refusal("it must be a plain, dense tensor in host memory or on a CUDA device");
  }
  return {name, as_dtype(tensor.scalar_type()), as_dims(tensor.sizes()),
          Slot::Storage{static_cast<std::byte*>(tensor.data_ptr()), as_dims(tensor.strides()),
                        tensor.is_cuda() ? static_cast<int>(tensor.get_device()) : -1}};
}

/// Names for the same elements are a tie.
std::vector<Slot> as_slots(const TensorMap& tensors) {
  std::vector<Slot> slots;
  std::map<std::tuple<std::byte*, Dims, Dims, DType>, int> ties;
  for (const auto& entry : tensors) {
    Slot slot = within([&] { return "tensor " + in_quotes(entry.first); },
                       [&] { return as_slot(entry.first, entry.second); });
    if (const auto [data, view] = slot.memory(); view.bytes() > 0) {
      const std::tuple elements(data, slot.shape, view.strides, slot.dtype);
      slot.tie = ties.emplace(elements, static_cast<int>(ties.size())).first->second;
    }
    slots.push_back(std::move(slot));
  }
  return slots;
}

Weights load_on(const Ranks& ranks, const std::string& path, const Options& options) {
  Weights weights;
  run_job(ranks, options, [&](Job& job) {
    Loaded loaded = load_weights(job, path, options, cpp_caller());
    for (const OwnedTensor& owned : loaded.tensors) {
      const at::Tensor tensor = as_tensor(owned);
      for (const std::string& name : owned.names) weights.tensors[name] = tensor;
    }
    weights.report = std::move(loaded.report);
    weights.device_map = std::move(loaded.device_map);
    weights.origin = std::move(loaded.origin);
  });
  return weights;
}

/// Autograd must learn of the write, as of any other that is made in place.
void note_written(const TensorMap& tensors) {
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

Report load_into_on(const Ranks& ranks, const TensorMap& tensors, const std::string& path,
                    const Options& options, Match match) {
  Report report;
  run_job(ranks, options, [&](Job& job) {
    const Recipient recipient{
        .slots = as_slots(tensors), .strict = match == Match::exact, .owner = tensors};
    report = fill_recipient(job, path, options, recipient, cpp_caller()).report;
  });
  note_written(tensors);
  return report;
}

std::vector<std::string> save_on(const Ranks& ranks, const Weights& weights,
                                 const std::string& path, const Options& options,
                                 Existing existing) {
  std::vector<std::string> warnings;
  run_job(ranks, options, [&](Job& job) {
    if (!weights.origin) throw refusal("only the weights that tpload::load returned can be saved");
    warnings = save_weights(job, *weights.origin, as_slots(weights.tensors), path, options,
                            existing == Existing::replace, cpp_caller());
  });
  return warnings;
}

}  // namespace

const at::Tensor& Weights::at(const std::string& name) const {
  if (const auto found = tensors.find(name); found != tensors.end()) return found->second;
  throw refusal("this rank holds no tensor ", in_quotes(name),
                suggest(name, transformed(tensors, &TensorMap::value_type::first)));
}

Weights load(const std::filesystem::path& checkpoint, const Options& options, MPI_Comm comm) {
  return load_on(comm, checkpoint, options);
}

Weights load(const std::filesystem::path& checkpoint, const Options& options) {
  return load_on(std::nullopt, checkpoint, options);
}

Report load_into(const TensorMap& tensors, const std::filesystem::path& checkpoint,
                 const Options& options, MPI_Comm comm, Match match) {
  return load_into_on(comm, tensors, checkpoint, options, match);
}

Report load_into(const TensorMap& tensors, const std::filesystem::path& checkpoint,
                 const Options& options, Match match) {
  return load_into_on(std::nullopt, tensors, checkpoint, options, match);
}

Report transfer(const Source& source, const TensorMap& target, const Options& options,
                MPI_Comm comm, Match match) {
  Report report;
  const auto work = [&](Job& job) {
    Party party{as_slots(source.tensors), source.origin, source.config, source.tensors};
    if (!target.empty())
      party.target = {.slots = as_slots(target), .strict = match == Match::exact, .owner = target};
    Caller caller = cpp_caller();
    caller.nccl_keeper = &process_nccl_keeper();
    const std::optional<Filled> filled = transfer_weights(job, party, options, caller).filled;
    if (!filled) throw refusal("no rank wants anything; pass a target on at least one");
    report = filled->report;
  };
  run_job(comm, options, work, kTargetsUntouched);
  note_written(target);
  return report;
}

void disconnect() { drop_what_is_kept(); }

std::vector<std::string> save(const Weights& weights, const std::filesystem::path& folder,
                              const Options& options, MPI_Comm comm, Existing existing) {
  return save_on(comm, weights, folder, options, existing);
}

std::vector<std::string> save(const Weights& weights, const std::filesystem::path& folder,
                              const Options& options, Existing existing) {
  return save_on(std::nullopt, weights, folder, options, existing);
}

}  // namespace tpload
