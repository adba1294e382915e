#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>
#include <set>

#include "schedule/chunks.h"
#include "schedule/exchange_gain.h"
#include "schedule/plan.h"
#include "schedule/relay.h"
#include "schedule/rounds.h"

// Plays all ranks' plans against each other. A stored byte's value is its place in the files, so
// each element of each rank's tensors shows where it came from.

namespace tpload {
namespace {

using Values = std::vector<int64_t>;
constexpr int64_t kUnwritten = -1;
constexpr int64_t kZero = -2;
constexpr int64_t kFileSpan = int64_t{1} << 40;

template <class Visit>
void for_each_element(const Box& box, const Visit& visit) {
  for (int64_t row = box.origin[0]; row < box.along(0).end; ++row) {
    for (int64_t column = box.origin[1]; column < box.along(1).end; ++column) visit(row, column);
  }
}

int64_t stored_at(int file, const View& view, int64_t row, int64_t column) {
  return file * kFileSpan + view.offset + (row - view.box.origin[0]) * view.strides[0] +
         (column - view.box.origin[1]) * view.strides[1];
}

struct RandomTensor {
  Dims shape;
  std::optional<SplitRule> rule;
  std::vector<Piece> pieces;
  Values places;  ///< Of each element, row-major.
  Slicing slicing;
  std::vector<int> stages;
};

class RandomJob {
 public:
  RandomJob(unsigned seed, const Mesh& mesh, int tensor_count) : random_(seed) {
    const int64_t chunk = 16 << between(0, 7);
    request = {.mesh = mesh,
               .budget = {chunk, 3 * chunk, 0, between(0, 64)},
               .exchange = between(0, 3) > 0,
               .stage_everything = between(0, 1) == 1,
               .relays = between(0, 1) == 1};
    for (int file = 0; file < kFiles; ++file) {
      request.files.push_back({int64_t{1} << between(0, 10)});
      request.files.back().cached = between(0, 2) == 0;
      const int readers =
          request.exchange && !request.relays && between(0, 3) == 0 ? between(1, mesh.size()) : 0;
      for (int rank = mesh.size() - readers; rank < mesh.size(); ++rank)
        request.files.back().readers.push_back(rank);
    }
    for (int i = 0; i < tensor_count; ++i) {
      RandomTensor& tensor = tensors.emplace_back(draw_tensor(mesh));
      request.demands.push_back({tensor.pieces, &tensor.slicing, tensor.stages,
                                 between(0, 1) == 0 ? DType::uint8 : DType::float64});
    }
  }

  PlanRequest request;
  std::deque<RandomTensor> tensors;

 private:
  static constexpr int kFiles = 3;

  int between(int least, int most) {
    return least + static_cast<int>(random_() % (most - least + 1));
  }

  Split draw_split(int tp, bool may_pad) {
    for (;;) {
      const auto kind = static_cast<Split::Kind>(between(0, may_pad ? 3 : 2));
      const int64_t groups =
          between(0, 1) == 0 ? between(1, 2 * tp) : std::max(1, tp >> between(0, 3));
      const int64_t count = kind == Split::Kind::heads ? groups * between(1, 8) : groups;
      Split split{"", kind, count, kind == Split::Kind::vocabulary ? 1 : between(1, 2), groups};
      if (!split.obstacle(tp, true)) return split;
    }
  }

  RandomTensor draw_tensor(const Mesh& mesh) {
    RandomTensor tensor{{between(1, 6), between(1, 6)}};
    if (const int sections = between(0, 3); sections > 0) {
      SplitRule& rule = tensor.rule.emplace(SplitRule{between(0, 1)});
      tensor.shape[rule.axis] = 0;
      for (int i = 0; i < sections; ++i)
        tensor.shape[rule.axis] +=
            rule.sections.emplace_back(draw_split(mesh.tp, sections == 1)).extent();
    }
    tensor.slicing = slice_tensor(tensor.shape, tensor.rule ? &*tensor.rule : nullptr, mesh.tp);
    tensor.stages = {between(0, mesh.pp - 1)};
    if (between(0, 3) == 0 && tensor.stages[0] < mesh.pp - 1) tensor.stages.push_back(mesh.pp - 1);
    store(tensor);
    return tensor;
  }

  /// In shards along either axis, some of them transposed.
  void store(RandomTensor& tensor) {
    const DType dtype = between(0, 1) == 0 ? DType::uint8 : DType::float32;
    const int axis = between(0, 1);
    const int shards = between(1, static_cast<int>(std::min<int64_t>(tensor.shape[axis], 5)));
    tensor.places.resize(tensor.shape.product());
    for (int shard = 0; shard < shards; ++shard) {
      Piece piece{
          between(0, kFiles - 1),
          View::dense(Box::whole(tensor.shape).with(axis, dealt(tensor.shape[axis], shards, shard)),
                      dtype, end_)};
      if (between(0, 3) == 0)
        piece.view.strides = {width(dtype), width(dtype) * piece.view.box.shape[0]};
      end_ += piece.view.span();
      for_each_element(piece.view.box, [&](int64_t row, int64_t column) {
        tensor.places[row * tensor.shape[1] + column] =
            stored_at(piece.file, piece.view, row, column);
      });
      tensor.pieces.push_back(piece);
    }
  }

  std::mt19937 random_;
  int64_t end_ = 0;
};

/// From the split rule alone: the rank's rows of each section, one after the other.
Values wanted_by(const RandomTensor& tensor, int tp, int tp_index) {
  if (!tensor.rule) return tensor.places;
  std::vector<int64_t> picked;
  int64_t start = 0;
  for (const Split& section : tensor.rule->sections) {
    const Range part = section.part(tp, tp_index);
    for (int64_t i = part.begin; i < part.end; ++i)
      picked.push_back(i < section.extent() ? start + i : kZero);
    start += section.extent();
  }
  const int axis = tensor.rule->axis;
  Values wanted;
  for_each_element(
      Box::whole(tensor.shape.with(axis, std::ssize(picked))), [&](int64_t row, int64_t column) {
        const int64_t source = picked[axis == 0 ? row : column];
        const int64_t index =
            axis == 0 ? source * tensor.shape[1] + column : row * tensor.shape[1] + source;
        wanted.push_back(source == kZero ? kZero : tensor.places[index]);
      });
  return wanted;
}

class Simulation {
 public:
  explicit Simulation(const RandomJob& job)
      : job_(job), mesh_(job.request.mesh), held_(mesh_.size()), writers_(mesh_.size()) {}

  void run() {
    std::vector<Plan> plans;
    for (int rank = 0; rank < mesh_.size(); ++rank)
      send(rank, plans.emplace_back(make_plan(job_.request, rank)));
    for (int rank = 0; rank < mesh_.size(); ++rank) {
      for (const Round& round : plans[rank].rounds) {
        if (round.number < kFirstRelayRound) receive(rank, round, plans[rank]);
      }
    }
    play_relay(plans);
    int64_t bytes_read = 0;
    for (int rank = 0; rank < mesh_.size(); ++rank) {
      expect_complete(rank);
      EXPECT_EQ(plans[rank].job_exchanges, exchanged_);
      bytes_read += plans[rank].bytes_read;
    }
    EXPECT_TRUE(in_flight_.empty()) << "a send has no receive";
    EXPECT_EQ(bytes_read, job_bytes_to_read(job_.request));
    if (job_.request.exchange) {
      EXPECT_EQ(
          std::ranges::count_if(times_read_, [](const auto& entry) { return entry.second != 1; }),
          0);
    }
  }

 private:
  using Outbox = std::map<int64_t, std::pair<Values, int64_t>>;  ///< Values and bytes, by offset.

  struct Sent {
    int64_t bytes = 0;
    Outbox parts;  ///< By their offsets in the message.
  };

  /// Which part of a rank's plan writes an element.
  struct Writer {
    enum class Kind : std::uint8_t { direct_read, local_round, round };

    Kind kind = Kind::direct_read;
    std::size_t index = 0;
  };

  static void put(Outbox& box, int64_t offset, const Values& values, int64_t bytes) {
    const auto next = box.lower_bound(offset);
    EXPECT_TRUE(next == box.end() || offset + bytes <= next->first);
    EXPECT_TRUE(next == box.begin() ||
                std::prev(next)->first + std::prev(next)->second.second <= offset);
    EXPECT_EQ(offset % kStagingAlignment, 0);
    box[offset] = {values, bytes};
  }

  void write(int rank, int slot, const Box& box, const Values& values) {
    const Dims& shape = job_.tensors[slot].slicing.shapes[mesh_.tp_index_of(rank)];
    ASSERT_TRUE(Box::whole(shape).contains(box));
    ASSERT_EQ(box.elements(), std::ssize(values));
    Values& tensor = held_[rank].try_emplace(slot, shape.product(), kUnwritten).first->second;
    auto& writers = writers_[rank].try_emplace(slot, shape.product()).first->second;
    auto value = values.begin();
    bool rewritten = false;
    for_each_element(box, [&](int64_t row, int64_t column) {
      rewritten |= std::exchange(tensor[row * shape[1] + column], *value++) != kUnwritten;
      writers[row * shape[1] + column] = writer_;
    });
    EXPECT_FALSE(rewritten);
  }

  void read(int rank, const Read& read, Outbox& outbox) {
    const std::vector<int>& readers = job_.request.files[read.piece->file].readers;
    EXPECT_TRUE(readers.empty() || std::ranges::binary_search(readers, rank));
    EXPECT_LE(read.view.span(), job_.request.budget.chunk);
    for (const Delivery& delivery : read.deliveries) {
      ASSERT_TRUE(read.view.box.contains(delivery.box));
      Values values;
      for_each_element(delivery.box, [&](int64_t row, int64_t column) {
        ++times_read_[values.emplace_back(stored_at(read.piece->file, read.view, row, column))];
      });
      if (delivery.at) write(rank, read.slot, {*delivery.at, delivery.box.shape}, values);
      if (!delivery.outbox_offset) continue;
      put(outbox, *delivery.outbox_offset, values, std::ssize(values) * width(read.view.dtype));
    }
  }

  void expect_landings_apart(const Round& round) const {
    EXPECT_LE(round.landing_bytes, job_.request.budget.box);
    Outbox landed;
    for (const Read& each : round.reads) {
      put(landed, each.landing, {}, each.view.bytes());
      EXPECT_LE(each.landing + each.view.bytes(), round.landing_bytes);
    }
  }

  void send(int rank, const Plan& plan) {
    Outbox outbox;
    writer_ = {};
    for (const Read& direct : plan.direct_reads) read(rank, direct, outbox);
    const PlanRequest& request = job_.request;
    EXPECT_TRUE(request.stage_everything || (request.exchange && request.relays)
                    ? plan.direct_reads.empty()
                    : plan.local_rounds.empty());
    for (const Round& round : plan.local_rounds) {
      expect_landings_apart(round);
      writer_ = {Writer::Kind::local_round,
                 static_cast<std::size_t>(&round - plan.local_rounds.data())};
      for (const Read& own : round.reads) read(rank, own, outbox);
    }
    EXPECT_TRUE(outbox.empty());
    for (const Round& round : plan.rounds) {
      if (job_.request.stage_everything) expect_landings_apart(round);
      // Nothing waits for an exchange that it has no part in.
      for (const Read& staged : round.reads) {
        EXPECT_TRUE(std::ranges::any_of(staged.deliveries, [](const Delivery& each) {
          return each.outbox_offset.has_value();
        }));
      }
      EXPECT_LE(std::max(round.outbox_bytes, round.inbox_bytes), job_.request.budget.box);
      if (round.number >= kFirstRelayRound) continue;
      EXPECT_TRUE(round.relayed.empty());
      outbox.clear();
      enter(round, plan);
      for (const Read& staged : round.reads) read(rank, staged, outbox);
      post(rank, round, outbox);
    }
    // Rounds in the same order on all ranks are what rules out a deadlock.
    EXPECT_TRUE(std::ranges::is_sorted(plan.rounds, {}, &Round::number));
    for (const auto& [slot, box] : plan.padding)
      write(rank, slot, box, Values(box.elements(), kZero));
  }

  void enter(const Round& round, const Plan& plan) {
    writer_ = {Writer::Kind::round, static_cast<std::size_t>(&round - plan.rounds.data())};
  }

  void post(int rank, const Round& round, const Outbox& outbox) {
    for (const auto& [peer, offset, bytes] : round.sends) {
      exchanged_ = true;
      EXPECT_TRUE(peer != rank && offset + bytes <= round.outbox_bytes);
      Sent& sent = in_flight_[{round.number, rank, peer}].emplace_back(Sent{bytes});
      for (auto part = outbox.find(offset);
           part != outbox.end() && part->first + part->second.second <= offset + bytes; ++part) {
        sent.parts[part->first - offset] = part->second;
      }
    }
  }

  static void expect_alone_in_its_message(const Receipt& part,
                                          const std::vector<Transfer>& messages) {
    if (!part.sole_of) return;
    EXPECT_EQ(messages.at(*part.sole_of).offset, part.view.offset);
    EXPECT_EQ(messages.at(*part.sole_of).bytes, part.view.bytes());
  }

  void receive(int rank, const Round& round, const Plan& plan) {
    enter(round, plan);
    Outbox inbox;
    for (const auto& [peer, offset, bytes] : round.receives) {
      const auto sent = in_flight_.find({round.number, peer, rank});
      ASSERT_NE(sent, in_flight_.end()) << "a receive has no send in its round";
      EXPECT_TRUE(bytes == sent->second.front().bytes && offset + bytes <= round.inbox_bytes);
      for (const auto& [at, part] : sent->second.front().parts)
        put(inbox, offset + at, part.first, part.second);
      sent->second.pop_front();
      if (sent->second.empty()) in_flight_.erase(sent);
    }
    EXPECT_EQ(inbox.size(), round.receipts.size());
    for (const Receipt& receipt : round.receipts) {
      write(rank, receipt.slot, receipt.view.box, inbox.at(receipt.view.offset).first);
      expect_alone_in_its_message(receipt, round.receives);
    }
  }

  /// It may only send what the rounds that it awaits have written, and those must precede it.
  void relay(int rank, const Round& round, const Plan& plan) {
    EXPECT_TRUE(round.reads.empty());
    EXPECT_LE(round.rounds_awaited, static_cast<std::size_t>(&round - plan.rounds.data()));
    EXPECT_LE(round.local_rounds_awaited, plan.local_rounds.size());
    const std::array awaited{std::size_t{0}, round.local_rounds_awaited, round.rounds_awaited};
    Outbox outbox;
    for (const Receipt& part : round.relayed) {
      EXPECT_EQ(part.view.dtype, job_.request.demands[part.slot].dtype);
      const int64_t columns = job_.tensors[part.slot].slicing.shapes[mesh_.tp_index_of(rank)][1];
      Values values;
      for_each_element(part.view.box, [&](int64_t row, int64_t column) {
        values.push_back(held_[rank].at(part.slot).at(row * columns + column));
        const auto [kind, index] = writers_[rank].at(part.slot).at(row * columns + column);
        EXPECT_LT(index, awaited[static_cast<std::size_t>(kind)]);
      });
      put(outbox, part.view.offset, values, part.view.bytes());
      expect_alone_in_its_message(part, round.sends);
    }
    post(rank, round, outbox);
  }

  void play_relay(const std::vector<Plan>& plans) {
    std::map<int64_t, std::vector<std::pair<int, const Round*>>> by_number;
    for (int rank = 0; rank < mesh_.size(); ++rank) {
      for (const Round& round : plans[rank].rounds) {
        if (round.number >= kFirstRelayRound) by_number[round.number].emplace_back(rank, &round);
      }
    }
    for (const auto& [number, rounds] : by_number) {
      for (const auto& [rank, round] : rounds) relay(rank, *round, plans[rank]);
      for (const auto& [rank, round] : rounds) receive(rank, *round, plans[rank]);
    }
  }

  void expect_complete(int rank) {
    for (int slot = 0; slot < std::ssize(job_.tensors); ++slot) {
      const RandomTensor& tensor = job_.tensors[slot];
      const bool holds = std::ranges::count(tensor.stages, mesh_.stage_of(rank)) > 0;
      EXPECT_TRUE(held_[rank][slot] ==
                  (holds ? wanted_by(tensor, mesh_.tp, mesh_.tp_index_of(rank)) : Values()))
          << "rank " << rank << ", tensor " << slot;
    }
  }

  const RandomJob& job_;
  const Mesh& mesh_;
  std::vector<std::map<int, Values>> held_;
  std::vector<std::map<int, std::vector<Writer>>> writers_;  ///< Of the elements in `held_`.
  Writer writer_;
  bool exchanged_ = false;
  std::map<int64_t, int> times_read_;
  std::map<std::tuple<int64_t, int, int>, std::deque<Sent>> in_flight_;  ///< By round, from, to.
};

}  // namespace

TEST(Planner, WritesEveryWantedElementOnceOnSmallMeshes) {
  for (unsigned seed = 0; seed < 504 && !HasFailure(); ++seed) {
    const Mesh mesh{static_cast<int>(1 + seed % 7), static_cast<int>(1 + seed / 7 % 3),
                    static_cast<int>(1 + seed / 21 % 6)};
    SCOPED_TRACE(seed);
    Simulation(RandomJob(seed, mesh, 6)).run();
  }
}

TEST(Planner, WritesEveryWantedElementOnceOn1024Ranks) {
  unsigned seed = 1000;
  for (const Mesh& mesh :
       {Mesh{8, 16, 8}, Mesh{1024, 1, 1}, Mesh{1, 1, 1024}, Mesh{32, 2, 16}, Mesh{100, 5, 2}}) {
    SCOPED_TRACE(++seed);
    RandomJob job(seed, mesh, mesh.tp > 500 ? 2 : 5);
    job.request.relays = false;
    Simulation(job).run();
    if (mesh.dp == 1) continue;
    for (FileTraits& file : job.request.files) file.readers.clear();
    job.request.exchange = job.request.relays = true;
    Simulation(job).run();
  }
}

TEST(Planner, SmallTensorsAreReadInLongRunsAndSentInFewMessages) {
  constexpr int kTensors = 4096;
  constexpr int kStage = 0;
  const Dims shape{64, 1024};
  const SplitRule rule{0, {Split{"", Split::Kind::rows, 64, 1, 64}}};
  const Slicing slicing = slice_tensor(shape, &rule, 4);
  std::vector<Piece> pieces(kTensors);
  PlanRequest request{
      .mesh = {4}, .files = {{}}, .budget = StagingBudget::divide(256 * kMiB, 1, true)};
  request.demands.reserve(kTensors);
  for (int i = 0; i < kTensors; ++i) {
    pieces[i].view = View::dense(Box::whole(shape), DType::uint8, i * shape.product());
    request.demands.push_back({{&pieces[i], 1}, &slicing, {&kStage, 1}});
  }
  for (int rank = 0; rank < 4; ++rank) {
    const Plan plan = make_plan(request, rank);
    int64_t runs = 0;
    int64_t end = -1;
    for (const Round& round : plan.rounds) {
      EXPECT_LE(round.sends.size(), 3U);
      for (const Read& read : round.reads)
        runs += std::exchange(end, read.view.byte_range().end) != read.view.offset ? 1 : 0;
    }
    EXPECT_EQ(plan.bytes_read, 64 * kMiB);
    EXPECT_TRUE(plan.direct_reads.empty());
    EXPECT_EQ(runs, plan.bytes_read / request.budget.chunk);
  }
}

TEST(Planner, RanksShareTheBandsThatLieBetweenTheirOwnParts) {
  constexpr int kTensors = 1024;
  constexpr int kStage = 0;
  const Dims shape{16, 4096};
  const Split rows{"", Split::Kind::rows, 16, 1, 16};
  const SplitRule by_rows{0, {rows}};
  const SplitRule by_columns{1, {Split{"", Split::Kind::rows, 4096, 1, 4096}}};
  const std::array slicings{slice_tensor(shape, &by_rows, 2), slice_tensor(shape, &by_columns, 2)};
  std::vector<Piece> pieces(kTensors);
  PlanRequest request{
      .mesh = {2}, .files = {{}}, .budget = StagingBudget::divide(256 * kMiB, 1, true)};
  request.files[0].cached = true;
  request.demands.reserve(kTensors);
  for (int i = 0; i < kTensors; ++i) {
    pieces[i].view = View::dense(Box::whole(shape), DType::uint8, i * shape.product());
    request.demands.push_back({{&pieces[i], 1}, &slicings[i % 2], {&kStage, 1}});
  }
  EXPECT_EQ(make_plan(request, 0).bytes_read, make_plan(request, 1).bytes_read);
}

namespace {

/// `count` equal bf16 tensors, end to end in one file, for GPUs.
struct UniformJob {
  static constexpr int kStage = 0;

  UniformJob(const Mesh& mesh, const Dims& shape, std::optional<int> split_axis, int count)
      : pieces(count),
        request{.mesh = mesh,
                .files = {{}},
                .stage_everything = true,
                .relays = should_relay(mesh, {})} {
    request.budget = StagingBudget::divide(256 * kMiB, request.team().dp, false);
    const int64_t extent = shape[split_axis.value_or(0)];
    const SplitRule rule{split_axis.value_or(0), {Split{"", Split::Kind::rows, extent, 1, extent}}};
    slicing = slice_tensor(shape, split_axis ? &rule : nullptr, mesh.tp);
    request.demands.reserve(count);
    for (int i = 0; i < count; ++i) {
      pieces[i].view = View::dense(Box::whole(shape), DType::bfloat16, 2 * shape.product() * i);
      request.demands.push_back({{&pieces[i], 1}, &slicing, {&kStage, 1}, DType::bfloat16});
    }
  }

  Slicing slicing;
  std::vector<Piece> pieces;
  PlanRequest request;
};

}  // namespace

TEST(Planner, SmallReplicatedTensorsShareMessagesAndFitAKernelsTable) {
  const UniformJob job({8}, {4, 16}, std::nullopt, 20000);
  const Plan plan = make_plan(job.request, 3);
  ASSERT_FALSE(plan.rounds.empty());
  for (const Round& round : plan.rounds) {
    EXPECT_LE(round.sends.size() + round.receives.size(), 14U);
    EXPECT_LE(std::ssize(round.receipts), kMostPartsInRound);
  }
}

TEST(Planner, ManyReplicasReadAlikeAndEachHasFewPeersAndRounds) {
  constexpr int kTensors = 2048;
  constexpr int64_t kBytesOfRank = 128 * kMiB * kTensors / 8;
  for (const int axis : {0, 1}) {
    for (const int replicas : {8, 512}) {
      const UniformJob job({8, 1, replicas}, {8192, 8192}, axis, kTensors);
      const int rank = job.request.mesh.size() - 3;
      const Plan plan = make_plan(job.request, rank);
      EXPECT_EQ(plan.bytes_read, kBytesOfRank / replicas);
      EXPECT_LE(std::ssize(plan.rounds), 3 * kBytesOfRank / job.request.budget.box / 2);
      std::set<int> peers;
      for (const Round& round : plan.rounds) {
        EXPECT_LE(round.sends.size() + round.receives.size(), 14U);
        for (const Transfer& each : round.sends) peers.insert(each.peer);
        for (const Transfer& each : round.receives) peers.insert(each.peer);
      }
      EXPECT_EQ(peers.size(), axis == 0 ? 2U : 9U);
    }
  }
}

TEST(Planner, OnlyManyReplicasThatCanAllReadRelay) {
  EXPECT_TRUE(should_relay({2, 1, 5}, std::array{FileTraits{.remote = true}}));
  EXPECT_FALSE(should_relay({8, 8, 4}, std::array{FileTraits{}}));
  EXPECT_FALSE(should_relay({2, 1, 5}, std::array{FileTraits{}, FileTraits{.readers = {0}}}));
}

TEST(Planner, NcclIsStartedOnlyWhereItSavesMoreThanItsStart) {
  const auto repays = [](const Mesh& mesh, std::optional<int> axis, int tensors, FileTraits file) {
    UniformJob job(mesh, {8192, 8192}, axis, tensors);
    job.request.files = {std::move(file)};
    return exchange_repays_nccl_start(job.request);
  };
  const FileTraits cold;
  const FileTraits cached{.cached = true};
  EXPECT_FALSE(repays({8}, 1, 1, cold));
  EXPECT_TRUE(repays({8}, 1, 100, cold));
  EXPECT_FALSE(repays({8}, 1, 100, cached));
  EXPECT_TRUE(repays({1, 1, 8}, std::nullopt, 1000, cached));
  EXPECT_TRUE(repays({8}, 1, 1, {.readers = {0}, .cached = true}));
}

TEST(Planner, TheLeastStagingHoldsAllItsBuffers) {
  for (const int64_t staging : {StagingBudget::kLeast, 100 * kMiB + 1, 64 * kGiB}) {
    const auto [chunk, box, bounce, packed] = StagingBudget::divide(staging, 1024, false);
    EXPECT_LE(2 * box * StagingBudget::kLanes + bounce, staging);
    EXPECT_LE(2 * chunk, box);
  }
}

}  // namespace tpload
