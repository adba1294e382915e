#pragma once

#include <iterator>
#include <vector>

#include "core/wire.h"
#include "job/job.h"

namespace tpload {

/// Collective: every rank's items, in the order of the ranks.
template <class Item>
std::vector<Item> gather_items(Job& job, const std::vector<Item>& own) {
  std::vector<Item> all;
  for (const std::string& bytes : job.all_gather(to_wire(own)))
    std::ranges::move(from_wire<std::vector<Item>>(bytes), std::back_inserter(all));
  return all;
}

/// Collective: adds up the ranks' lists, which are equally long, item by item.
template <class Item>
std::vector<Item> sum_over_ranks(Job& job, const std::vector<Item>& own) {
  return from_wire<std::vector<Item>>(
      job.reduce(to_wire(own), [&](const std::vector<std::string>& by_rank) {
        std::vector<Item> sums(own.size());
        for (const std::string& bytes : by_rank) {
          const auto items = from_wire<std::vector<Item>>(bytes);
          for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += items.at(i);
        }
        return to_wire(sums);
      }));
}

}  // namespace tpload
