#include <gmock/gmock.h>

#include <map>
#include <thread>

#include "backends/mpi/channel.h"
#include "backends/mpi/mpi_peers.h"
#include "core/errors.h"
#include "core/poll_until.h"

namespace tpload {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr double kPatience = 20;

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

int next_of(const Peers& peers) { return (peers.rank() + 1) % peers.size(); }
int previous_of(const Peers& peers) { return (peers.rank() + peers.size() - 1) % peers.size(); }

std::string pattern(int seed, int64_t bytes) {
  std::string text(bytes, '\0');
  for (int64_t i = 0; i < bytes; ++i) text[i] = static_cast<char>((i + seed) % 251);
  return text;
}

Message message(int peer, std::string& bytes) {
  return {peer, reinterpret_cast<std::byte*>(bytes.data()), std::ssize(bytes)};
}

void await(const PendingPtr& pending) {
  EXPECT_TRUE(poll_until(kPatience, [&] { return is_done(pending); }));
}

/// Every rank posts letters of these sizes to every other.
void expect_letters_arrive(Peers& peers, const std::vector<int64_t>& sizes) {
  std::map<int, std::vector<std::string>> expected;
  for (int peer = 0; peer < peers.size(); ++peer) {
    if (peer == peers.rank()) continue;
    for (int i = 0; i < std::ssize(sizes); ++i) {
      peers.post(peer, pattern(peers.rank() + i, sizes[i]));
      expected[peer].push_back(pattern(peer + i, sizes[i]));
    }
  }
  std::map<int, std::vector<std::string>> received;
  int64_t missing = std::ssize(sizes) * (peers.size() - 1);
  poll_until(kPatience, [&] {
    for (; auto letter = peers.poll(); --missing) received[letter->from].push_back(letter->bytes);
    return missing <= 0;
  });
  EXPECT_TRUE(received == expected) << missing << " letters are missing";
}

void expect_weights_go_round(Peers& peers, int64_t bytes) {
  std::string sent = pattern(peers.rank(), bytes);
  std::string received(bytes, '\0');
  await(peers.transport().exchange({message(next_of(peers), sent)},
                                   {message(previous_of(peers), received)}));
  EXPECT_TRUE(received == pattern(previous_of(peers), bytes));
}

TEST(MpiPeers, LettersOfMixedSizesKeepTheirOrder) {
  const auto peers = connect_mpi(MPI_COMM_WORLD, kPatience);
  EXPECT_FALSE(peers->poll().has_value());
  MPI_Barrier(MPI_COMM_WORLD);
  expect_letters_arrive(*peers, {3 * kMiB, 1, 0, 100 * kKiB, 5});
  EXPECT_TRUE(peers->close());
}

TEST(MpiPeers, LongLettersTravelInParts) {
  const auto peers = connect_mpi(MPI_COMM_WORLD, kPatience, 7);
  expect_letters_arrive(*peers, {6, 7, 8, 0, 14, 1000});
  EXPECT_TRUE(peers->close());
}

TEST(MpiPeers, CloseDropsUnreadLettersAndEndsAllUse) {
  const auto peers = connect_mpi(MPI_COMM_WORLD, kPatience);
  peers->post(next_of(*peers), pattern(0, kMiB));
  peers->post(next_of(*peers), "unread");
  EXPECT_TRUE(peers->close());
  EXPECT_THAT([&] { peers->poll(); }, ThrowsMessage<Error>(HasSubstr("closed")));
  expect_letters_arrive(*connect_mpi(MPI_COMM_WORLD, kPatience), {3});
}

TEST(MpiPeers, ASubCommunicatorHasItsOwnRanks) {
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world_rank() == 1 ? MPI_UNDEFINED : 0, -world_rank(), &part);
  if (part == MPI_COMM_NULL) {
    EXPECT_THAT([&] { connect_mpi(part, kPatience); },
                ThrowsMessage<Error>(HasSubstr("MPI_COMM_NULL")));
    return;
  }
  const auto peers = connect_mpi(part, kPatience);
  MPI_Comm_free(&part);
  EXPECT_EQ(peers->size(), 2);
  EXPECT_EQ(peers->rank(), world_rank() == 0 ? 1 : 0);
  expect_letters_arrive(*peers, {10});
  expect_weights_go_round(*peers, 10);
  EXPECT_TRUE(peers->close());
}

TEST(MpiPeers, RefusesAnIntercommunicator) {
  const int side = world_rank() == 0 ? 0 : 1;
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm inter = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, side, 0, &part);
  MPI_Intercomm_create(part, 0, MPI_COMM_WORLD, 1 - side, 0, &inter);
  EXPECT_THAT([&] { connect_mpi(inter, kPatience); },
              ThrowsMessage<Error>(HasSubstr("intercommunicator")));
  MPI_Comm_free(&inter);
  MPI_Comm_free(&part);
}

TEST(MpiPeers, RefusesAThreadThatMayNotCallMpi) {
  std::thread([] {
    EXPECT_THAT([] { connect_mpi(MPI_COMM_WORLD, kPatience); },
                ThrowsMessage<Error>(HasSubstr("MPI_THREAD_SERIALIZED")));
  }).join();
}

TEST(MpiTransport, PollingOneExchangeDrivesThemAllInOrder) {
  const auto peers = connect_mpi(MPI_COMM_WORLD, kPatience);
  const std::vector<int64_t> sizes{8 * kMiB, 1, 8 * kMiB};
  std::vector<std::string> sent(sizes.size());
  std::vector<std::string> received(sizes.size());
  std::vector<PendingPtr> exchanges;
  for (int i = 0; i < std::ssize(sizes); ++i) {
    sent[i] = pattern(peers->rank() + i, sizes[i]);
    received[i].resize(sizes[i]);
    exchanges.push_back(peers->transport().exchange({message(next_of(*peers), sent[i])},
                                                    {message(previous_of(*peers), received[i])}));
  }
  for (int i = static_cast<int>(sizes.size()) - 1; i >= 0; --i) {
    await(exchanges[i]);
    EXPECT_TRUE(received[i] == pattern(previous_of(*peers) + i, sizes[i])) << "message " << i;
  }
  peers->transport().finish();
  expect_weights_go_round(*peers, kKiB);
  EXPECT_TRUE(peers->close());
}

TEST(MpiTransport, AShortMessageIsAnError) {
  const auto peers = connect_mpi(MPI_COMM_WORLD, kPatience);
  std::string sent(4, 's');
  std::string received(8, 'r');
  const auto exchange = peers->transport().exchange({message(next_of(*peers), sent)},
                                                    {message(previous_of(*peers), received)});
  EXPECT_THAT([&] { await(exchange); },
              ThrowsMessage<Error>(HasSubstr("sent 4 bytes where 8 were expected")));
  EXPECT_TRUE(peers->transport().abandon());
  EXPECT_TRUE(peers->close());
}

TEST(MpiTransport, AbandonLeavesNothingForTheNextConnection) {
  const auto peers = connect_mpi(MPI_COMM_WORLD, kPatience);
  std::string small(16, 's');
  std::string large(4 * kMiB, 'l');
  std::string never_sent(kKiB, 'n');
  const int next = next_of(*peers);
  const auto unmatched = peers->transport().exchange({message(next, small), message(next, large)},
                                                     {message(next, never_sent)});
  EXPECT_FALSE(unmatched->done());
  EXPECT_TRUE(peers->transport().abandon());
  EXPECT_EQ(never_sent, std::string(kKiB, 'n'));
  expect_letters_arrive(*peers, {5});
  EXPECT_TRUE(peers->close());

  const auto fresh = connect_mpi(MPI_COMM_WORLD, kPatience);
  expect_weights_go_round(*fresh, 16);
  EXPECT_TRUE(fresh->close());
}

TEST(MpiPeers, CloseGivesUpOnARankThatDoesNotAnswer) {
  const auto peers = connect_mpi(MPI_COMM_WORLD, kPatience);
  if (world_rank() != 0) {
    EXPECT_FALSE(peers->close());
    EXPECT_TRUE(mpi_peer_was_lost());
  }
  MPI_Barrier(MPI_COMM_WORLD);
  // The late rank ends the others' barriers, so that this process may still finalise MPI.
  peers->close();
}

}  // namespace
}  // namespace tpload
