#pragma once

#include "model/model.h"

namespace tpload {

/// The model's tensors that one tensor of a layout is made of.
struct LayoutSources {
  struct Member {
    int source = 0;            ///< An index into the model's tensors.
    std::size_t position = 0;  ///< In its entry's sources.
    int64_t layer = 0;         ///< On the new axis of a stack.
  };

  std::string name;
  const LayoutSpec::Entry* entry = nullptr;  ///< Null if the layout does not mention it.
  bool stacked = false;
  std::vector<Member> members;  ///< By layer, then by position.
};

/// Groups the model's tensors by the names that `spec` gives them, in the order of first sources.
std::vector<LayoutSources> gather_sources(const Model& model, const LayoutSpec& spec);

}  // namespace tpload
