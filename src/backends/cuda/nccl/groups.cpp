#include "backends/cuda/nccl/groups.h"

#include <algorithm>
#include <map>

namespace tpload {

std::vector<MessageGroup> cut_into_groups(const MessageGroup& exchange, int rank, int size) {
  // Both ends know how far the receiver lies past the sender, and how many messages they have had.
  constexpr int kEachWay = kMostMessagesInGroup / 2;
  const int peers_in_group = std::clamp(size - 1, 1, kEachWay);
  const int messages_to_peer = kEachWay / peers_in_group;
  std::map<std::pair<int, int>, MessageGroup> by_place;
  const auto deal = [&](std::vector<Message> MessageGroup::*list, int direction) {
    std::map<int, int> earlier;
    for (const Message& message : exchange.*list) {
      const int distance = (direction * (message.peer - rank) + size) % size;
      const std::pair place(earlier[message.peer]++ / messages_to_peer,
                            (distance - 1) / peers_in_group);
      (by_place[place].*list).push_back(message);
    }
  };
  deal(&MessageGroup::sends, 1);
  deal(&MessageGroup::receives, -1);
  std::vector<MessageGroup> groups;
  groups.reserve(by_place.size());
  for (auto& [place, group] : by_place) groups.push_back(std::move(group));
  return groups;
}

}  // namespace tpload
