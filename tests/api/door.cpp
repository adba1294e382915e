// Makes the C++ library's calls for test_doors.py, and writes down what each throws.

#include <ATen/ops/zeros.h>
#include <tpload/tpload.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "pipeline/option_table.h"

namespace tpload {
namespace {

void call(const nlohmann::json& request) {
  Options options;
  for (const auto& [name, value] : request["options"].items())
    std::ranges::find(option_specs(), name, &OptionSpec::name)->set(options, value);
  const std::string checkpoint = request["checkpoint"];
  if (request["call"] == "load_into") {
    TensorMap tensors;
    for (const auto& [name, shape] : request["shapes"].items())
      tensors[name] = at::zeros(shape.get<std::vector<std::int64_t>>(), at::kHalf);
    load_into(tensors, checkpoint, options, MPI_COMM_WORLD);
    return;
  }
  const Weights weights = load(checkpoint, options, MPI_COMM_WORLD);
  if (request["call"] == "save") save(weights, request["out"], {}, MPI_COMM_WORLD);
}

}  // namespace
}  // namespace tpload

// NOLINTNEXTLINE(bugprone-exception-escape): the test sees the crash.
int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const std::string stem = std::string(argv[1]) + '.' + std::to_string(rank);
  nlohmann::json outcomes;
  for (const auto& request : nlohmann::json::parse(std::ifstream(stem + ".in"))) {
    try {
      tpload::call(request);
      outcomes.push_back({0, ""});
    } catch (const tpload::Error& error) {
      outcomes.push_back({static_cast<int>(error.kind()), error.what()});
    }
  }
  std::ofstream(stem + ".out") << outcomes;
  MPI_Finalize();
}
