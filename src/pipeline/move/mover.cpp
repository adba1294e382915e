#include "pipeline/move/mover.h"

#include "core/address.h"
#include "core/errors.h"
#include "core/leak.h"
#include "core/lists.h"
#include "device/host_device.h"
#include "schedule/exchange_gain.h"
#include "store/local/open_file_limit.h"

namespace tpload {
namespace {

/// A disk or a file server needs many requests in flight, however few the CPUs.
constexpr int kLeastThreadsForDisks = 8;
constexpr int kMostThreads = 16;

/// With the default staging, each of these has room for a whole chunk and its alignment.
constexpr int kMostThreadsForDisks = 15;

Access chosen_access(const MoveSettings& settings, Access probed, int ranks) {
  switch (settings.io) {
    case Io::cached:
      return Access::cached;
    case Io::direct:
      return Access::direct;
    case Io::buffered:
      return Access::buffered;
    case Io::automatic:
      break;
  }
  // Ranks that read the same bytes should at least share them through the page cache.
  const bool rereads = settings.exchange == Exchange::never && ranks > 1;
  return probed == Access::direct && rereads ? Access::buffered : probed;
}

}  // namespace

Mover::Mover(Job& job, JobStorage& storage, const std::vector<SourceFile>& files,
             const Hardware& hardware, const MoveSettings& settings, Timeline& timeline)
    : job_(job),
      hardware_(hardware),
      settings_(settings),
      timeline_(timeline),
      gpu_link_(job, hardware, settings.nccl_comm) {
  const std::vector<std::string> paths = transformed(files, &SourceFile::path);
  const auto probed = settings.io == Io::automatic
                          ? storage.probe(paths)
                          : std::vector<JobStorage::Probed>(
                                paths.size(), {Access::cached, settings.io == Io::cached});
  std::vector<SourceFiles::Source> sources;
  bool all_cached = true;
  for (std::size_t file = 0; file < paths.size(); ++file) {
    const bool remote = is_address(paths[file]);
    sources.push_back(
        {storage.locate(paths[file]),
         remote ? Access::remote : chosen_access(settings, probed[file].access, job.size())});
    all_cached &= sources.back().access == Access::cached;
    traits_.push_back({.readers = sources.back().location.readers,
                       .cached = probed[file].cached_everywhere && !remote,
                       .remote = remote});
  }
  files_ = std::make_unique<SourceFiles>(std::move(sources));
  start_readers(all_cached);
}

Mover::Mover(Job& job, std::shared_ptr<MemoryFile> own, const std::vector<SourceFile>& files,
             const std::vector<std::vector<int>>& holders, const Hardware& hardware,
             const MoveSettings& settings, Timeline& timeline)
    : job_(job),
      hardware_(hardware),
      settings_(settings),
      timeline_(timeline),
      own_tensors_(std::move(own)),
      gpu_link_(job, hardware, settings.nccl_comm) {
  std::vector<SourceFiles::Source> sources;
  for (std::size_t file = 0; file < files.size(); ++file) {
    sources.push_back({{files[file].path}, Access::cached, own_tensors_});
    traits_.push_back({.shortest_run = 0, .readers = holders[file], .in_memory = true});
  }
  files_ = std::make_unique<SourceFiles>(std::move(sources));
  own_tensors_->download_with([this](int gpu, std::span<const std::byte> from, std::byte* to) {
    taps_.at(gpu).read(from, to);
  });
  start_readers(true);
}

/// Gives them if that device can copy from them itself. Otherwise reader threads read them as any
/// file, which is also how an observer gets to see them.
const MemoryFile* Mover::prepare_own_tensors(int gpu) {
  if (!own_tensors_) return nullptr;
  const std::vector<int> gpus = own_tensors_->gpus();
  if (observer_ == nullptr && std::ranges::count(gpus, gpu) == std::ssize(gpus))
    return own_tensors_.get();
  for (const int each : gpus) {
    if (each >= 0 && !taps_.contains(each)) taps_.emplace(each, open_device(each));
  }
  return nullptr;
}

void Mover::start_readers(bool all_cached) {
  const bool remote = std::ranges::any_of(traits_, &FileTraits::remote);
  const StagingBudget budget = StagingBudget::divide(settings_.staging, 1, true, traits_);
  int64_t bounce = budget.bounce;
  if (settings_.merges_adapters) factor_bytes_ = bounce / 2;
  bounce -= factor_bytes_;
  const int64_t for_a_chunk = std::max(budget.chunk, 4 * kMiB) + 2 * File::kDirectAlignment;
  int wanted = all_cached ? std::min(hardware_.cpus, kMostThreads)
                          : std::clamp(hardware_.cpus, kLeastThreadsForDisks, kMostThreadsForDisks);
  if (remote) {
    wanted = static_cast<int>(std::clamp<int64_t>(bounce / for_a_chunk, kMostThreadsForDisks,
                                                  StagingBudget::kMostRequests));
  }
  // Each reader may hold a file of its own, with two descriptors.
  const auto most_holders = static_cast<int64_t>(descriptor_share() / 2);
  const int64_t threads = std::min<int64_t>(
      {settings_.threads.value_or(wanted), bounce / Bounce::kLeast, most_holders});
  const int64_t each = std::min(bounce / threads, all_cached ? kMiB : for_a_chunk);
  bounces_.reserve(threads);
  while (std::ssize(bounces_) < threads) bounces_.emplace_back(each);
  pool_ = std::make_unique<WorkerPool>(static_cast<int>(threads), hardware_.reader_cpus);
}

std::unique_ptr<Device> Mover::open_device(int gpu) {
  if (gpu < 0) return make_host_device(*pool_);
  return hardware_.runtime->open(gpu, hardware_.caller.allocator,
                                 gpu == hardware_.gpu ? settings_.cuda_stream : nullptr);
}

PlanRequest Mover::request_for(const Pass& pass, const Checkpoint& checkpoint,
                               const Placement& placement) const {
  const bool on_host = !pass.home.is_stage() || hardware_.runtime == nullptr;
  PlanRequest request = pass.request(blank_request(settings_, placement.mesh, traits_, on_host),
                                     checkpoint, placement);
  if (settings_.exchange == Exchange::automatic && !on_host && !gpu_link_.is_up())
    request.exchange = request.exchange && job_.size() > 1 && exchange_repays_nccl_start(request);
  return request;
}

void Mover::require_readable(const Plan& plan) const {
  const auto check_file = [&](int file) {
    const std::vector<int>& readers = traits_[file].readers;
    if (readers.empty() || std::ranges::binary_search(readers, job_.rank())) return;
    throw failure(printable(files_->path(file)), ": is missing on this host, and only ",
                  job_.describe(readers.front()), " and its like can read it; copy it here",
                  settings_.exchange == Exchange::never ? ", or drop --exchange never" : "");
  };
  const auto check = [&](const Read& read) { read.piece->for_each_file(check_file); };
  std::ranges::for_each(plan.direct_reads, check);
  for (const Round& round : plan.local_rounds) std::ranges::for_each(round.reads, check);
  for (const Round& round : plan.rounds) std::ranges::for_each(round.reads, check);
}

std::shared_ptr<Engine> Mover::make_engine(const Plan& plan, Device& device, int gpu,
                                           std::span<const Target> targets) {
  // Pinned staging lies on the NUMA node of whoever touches it first, and new threads inherit this.
  const ScopedAffinity near_gpu(hardware_.reader_cpus);
  return std::make_shared<Engine>(
      plan, targets,
      Engine::Parts{*files_, *pool_, bounces_, factor_bytes_, device, transport_, timeline_,
                    observer_, prepare_own_tensors(gpu)});
}

void Mover::run(const Plan& plan, Device& device, int gpu, Destination destination) {
  const auto allocate = [&] {
    if (destination.allocate) destination.allocate(destination.targets);
  };
  std::shared_ptr<Engine> engine;
  try {
    if (plan.job_exchanges) {
      transport_ = device.is_host() ? &job_.host_transport() : &gpu_link_.connect();
      if (transport_name_ != "nccl") transport_name_ = transport_->name();
    }
    require_readable(plan);
    if (device.is_host()) allocate();
    engine = make_engine(plan, device, gpu, destination.targets);
    engine->start();
    if (!device.is_host()) allocate();
    engine->run([&](const Engine::Status& status) {
      job_.poll(bytes_read_ + status.bytes_read, status.advanced, status.own_work);
    });
    finished_at_ = now();
    if (transport_ != nullptr) {
      job_.barrier();
      if (device.is_host()) {
        transport_->finish();
      } else {
        gpu_link_.finish();
      }
    }
  } catch (...) {
    const Error verdict = job_.fail(current_error());
    const bool network_quiet = transport_ == nullptr || transport_->abandon();
    pool_->cancel();
    if (!device.settle() || !network_quiet)
      leak(std::pair(std::move(engine), std::move(destination.owner)));
    throw Error(verdict);
  }
  transport_ = nullptr;
  bytes_read_ += plan.bytes_read;
  bytes_sent_ += plan.bytes_sent;
}

void Mover::read(std::span<const Wanted> wanted) {
  static constexpr int kOnlyStage = 0;
  PlanRequest request = blank_request(settings_, {}, traits_, true);
  request.exchange = false;
  std::vector<Slicing> slicings(wanted.size());
  Destination destination;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const auto& [tensor, memory] = wanted[i];
    const Box& box = memory.view.box;
    slicings[i] = {
        .shares = {{box, {{0, box.origin}}}}, .shapes = {box.shape}, .padding = {std::nullopt}};
    request.demands.push_back({tensor->pieces, &slicings[i], {&kOnlyStage, 1}});
    destination.targets.push_back({i, &tensor->name, memory, !settings_.allow_overflow});
  }
  run(make_plan(request, 0), *make_host_device(*pool_), -1, std::move(destination));
}

}  // namespace tpload
