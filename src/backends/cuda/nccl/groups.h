#pragma once

#include "transport/transport.h"

namespace tpload {

/// Groups of many hundreds of messages have hung NCCL.
inline constexpr int kMostMessagesInGroup = 96;

struct MessageGroup {
  std::vector<Message> sends;
  std::vector<Message> receives;
};

/// Cuts one exchange into groups, to be launched in order. All ranks follow one order, in which a
/// send and its receive have the same place, so no two wait for each other.
std::vector<MessageGroup> cut_into_groups(const MessageGroup& exchange, int rank, int size);

}  // namespace tpload
