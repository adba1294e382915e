#pragma once

#include <functional>
#include <memory>

#include "core/box.h"
#include "model/architecture.h"
#include "model/config.h"
#include "model/names.h"

namespace tpload {

struct Module {
  std::string name;  ///< Empty for the whole model.
  std::string class_name;
  int parent = -1;

  /// The innermost optional module that it is or lies in, or -1. A checkpoint has all of such a
  /// module or none of it, and it is no layer of the pipeline.
  int optional = -1;
};

/// A tensor as the architecture describes it, under its Hugging Face name.
struct ModelTensor {
  std::string name;
  int module = 0;
  Dims shape;
  std::shared_ptr<const SplitRule> split;  ///< Null if every rank holds all of it.
  int tied_to = -1;                        ///< The first tensor of its tie, if that is another.
  bool expected = true;   ///< False for one that the config rules out, such as an unused bias.
  bool computed = false;  ///< A buffer that the model makes itself, and no checkpoint provides.
  DType computed_dtype = DType::float32;

  /// For a tensor of one expert: which, of how many.
  struct Expert {
    int64_t index = 0;
    int64_t count = 0;
  };
  std::optional<Expert> expert;

  /// Whether axis 0 counts experts.
  bool stacks_experts = false;

  /// For a scale or the like, which follows its weight and that weight's other companions.
  struct Companion {
    int output_axis = -1;  ///< Follows the rows of a weight that is not split; -1 if none does.
    bool fills_blocks = false;  ///< Those rows end on a block's edge.
  };
  std::optional<Companion> companion;

  /// Whether a checkpoint that lacks it is incomplete.
  bool is_required() const { return expected && !computed && tied_to < 0; }
};

/// An architecture, applied to a config. Modules and tensors are in the order of registration.
struct Model {
  Architecture architecture;  ///< Its lists and layouts include those of its parts.
  std::vector<Module> modules;
  std::vector<ModelTensor> tensors;

  int optional_module_of(const ModelTensor& tensor) const {
    return modules[tensor.module].optional;
  }
};

/// A stored tensor's rows once its shards are joined, for sizes that a config leaves out.
using StoredRows = std::function<std::optional<int64_t>(const std::string& name)>;

Model build_model(Architecture architecture, const ModelConfig& config, const StoredRows& rows);

}  // namespace tpload
