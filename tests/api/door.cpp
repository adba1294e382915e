// Makes the C++ library's calls for tests/e2e: each line of STEM.RANK.in is a request, and gets a
// line of STEM.RANK.out that says what was thrown. support/python_door.py does the same in Python.

#include <ATen/ops/zeros.h>
#include <dlfcn.h>
#include <tpload/tpload.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "../faults/fault.h"
#include "pipeline/option_table.h"

namespace tpload {
namespace {

using Request = nlohmann::json;

/// Null unless tests/faults is preloaded.
template <class Function>
Function* from_injector(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

const auto arm = from_injector<decltype(faults::fault_arm)>("fault_arm");
const auto disarm = from_injector<decltype(faults::fault_disarm)>("fault_disarm");
const auto strikes = from_injector<decltype(faults::fault_strikes)>("fault_strikes");

Options options_of(const Request& request) {
  Options options;
  for (const auto& [name, value] : request["options"].items())
    std::ranges::find(option_specs(), name, &OptionSpec::name)->set(options, value);
  options.on_progress = [](const Progress&) {
    if (strikes != nullptr && strikes("progress")) throw std::runtime_error("the caller gave up");
  };
  return options;
}

/// `loaded` and `target` are the caller's, who looks at them whatever is thrown.
void call(const Request& request, Weights& loaded, TensorMap& target) {
  const Options options = options_of(request);
  const std::string verb = request["call"];
  const std::string checkpoint = request["checkpoint"];
  for (const auto& [name, shape] : request["shapes"].items())
    target[name] = at::zeros(shape.get<std::vector<std::int64_t>>(), at::kHalf);
  if (verb == "transfer") loaded = load(checkpoint, {.device = DeviceKind::cpu}, MPI_COMM_WORLD);
  if (arm != nullptr) arm();
  if (verb == "transfer") {
    transfer(loaded, target, options, MPI_COMM_WORLD);
  } else if (verb == "load_into") {
    load_into(target, checkpoint, options, MPI_COMM_WORLD);
  } else {
    loaded = load(checkpoint, options, MPI_COMM_WORLD);
  }
  if (verb == "save") save(loaded, request["out"], options, MPI_COMM_WORLD, Existing::replace);
}

void write_bytes(const TensorMap& tensors, const std::string& path) {
  std::ofstream file(path, std::ios::binary);
  for (const auto& [name, tensor] : tensors)
    file.write(static_cast<const char*>(tensor.data_ptr()), tensor.nbytes());
}

nlohmann::json answer(const Request& request) {
  const Request environment = request.value("environment", Request::object());
  for (const auto& [name, value] : environment.items())
    setenv(name.c_str(), value.get<std::string>().c_str(), 1);
  Weights loaded;
  TensorMap target;
  std::pair<int, std::string> thrown;
  try {
    call(request, loaded, target);
  } catch (const Error& error) {
    thrown = {static_cast<int>(error.kind()), error.what()};
  }
  if (disarm != nullptr) disarm();
  if (const std::string stem = request.value("dump", ""); !stem.empty()) {
    write_bytes(loaded.tensors, stem + ".loaded");
    write_bytes(target, stem + ".target");
  }
  return thrown;
}

}  // namespace
}  // namespace tpload

// NOLINTNEXTLINE(bugprone-exception-escape): the test sees the crash.
int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  if (tpload::disarm != nullptr) tpload::disarm();
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const std::string stem = std::string(argv[1]) + '.' + std::to_string(rank);
  std::ifstream requests(stem + ".in");
  std::ofstream answers(stem + ".out");
  for (std::string line; std::getline(requests, line);)
    answers << tpload::answer(nlohmann::json::parse(line)) << '\n' << std::flush;
  MPI_Finalize();
}
