// tpload._native. It links neither LibTorch nor MPI: python/tpload deals with torch's objects.

#include <pybind11/stl.h>
#include <tpload/plan.h>

#include <atomic>

#include "formats/checkpoint_path.h"
#include "job/launcher.h"
#include "job/runtimes.h"
#include "operations/inspect/inspect.h"
#include "pipeline/option_table.h"
#include "pipeline/settings.h"
#include "python/caller.h"
#include "python/conversions.h"
#include "python/group_peers.h"

namespace tpload {
namespace {

/// Only after a failure may a peer be gone for good.
std::atomic<int> unsuccessful_jobs = 0;

/// Under torchrun, a process that has made no group is on its own.
std::unique_ptr<Peers> connect_launcher(double timeout) {
  if (detect_launcher().kind == Launcher::Kind::torchrun) return nullptr;
  return without_gil([&] { return connect_launched_ranks(usable_timeout(timeout)); });
}

void run(const py::object& link, bool use_launcher, double timeout, const py::object& on_progress,
         const py::object& work) {
  ++unsuccessful_jobs;
  std::unique_ptr<Peers> peers;
  if (!link.is_none()) peers = connect_group(link);
  if (use_launcher) peers = connect_launcher(timeout);
  const auto tell_progress = [&](const Progress& progress) {
    in_python([&] { on_progress(progress.phase, progress.bytes_done, progress.bytes_total); });
  };
  without_gil([&] {
    Job job(std::move(peers), timeout, {tell_progress});
    job.run([&] { in_python([&] { work(py::cast(&job, py::return_value_policy::reference)); }); });
  });
  --unsuccessful_jobs;
}

void end_mpi() {
  const Launcher launcher = detect_launcher();
  if (launcher.size == 1 || !launcher.offers_mpi()) return;
  if (unsuccessful_jobs > 0) {
    load_mpi_runtime().finalize();
  } else {
    load_mpi_runtime().finalize_regardless();
  }
}

Loaded load(Job& job, const std::string& path, const Settings& settings) {
  return load_weights(job, path, to_options(settings), python_caller());
}

Filled fill(Job& job, const std::string& path, const Settings& settings,
            const py::object& recipient) {
  const Recipient model = to_recipient(recipient);
  return without_gil(
      [&] { return fill_recipient(job, path, to_options(settings), model, python_caller()); });
}

void save(Job& job, const Origin& origin, const py::object& slots, const std::string& folder,
          const Settings& settings, bool force) {
  const std::vector<Slot> tensors = to_slots(slots);
  without_gil([&] {
    save_weights(job, origin, tensors, folder, to_options(settings), force, python_caller());
  });
}

std::string plan_json(const std::string& path, const Settings& settings) {
  return to_json(plan(path, to_options(settings)));
}

std::string inspect_json(const std::string& path, const Settings& settings) {
  LocalStorage storage;
  return inspection_json(
      open_checkpoint(storage, resolve_checkpoint_path(path), open_settings(to_options(settings))));
}

std::map<std::string_view, bool> repeatable_by_option() {
  std::map<std::string_view, bool> options;
  for (const OptionSpec& spec : option_specs()) options.emplace(spec.name, spec.repeatable);
  return options;
}

py::list take_tensors(Loaded& loaded) {
  py::list tensors;
  for (const OwnedTensor& tensor : std::exchange(loaded.tensors, {}))
    tensors.append(to_python(tensor));
  return tensors;
}

py::list fillings_of(const Filled& filled) {
  py::list fillings;
  for (const auto& filling : filled.fillings)
    fillings.append(filling ? py::make_tuple(filling->first, info(filling->second).name)
                            : py::object(py::none()));
  return fillings;
}

void define_results(py::module_& module) {
  py::class_<Origin, std::shared_ptr<Origin>>(module, "Origin");  // NOLINT(bugprone-unused-raii)
  py::class_<Loaded>(module, "Loaded")
      .def("take_tensors", take_tensors)
      .def_readonly("device_map", &Loaded::device_map)
      .def_property_readonly("report", [](const Loaded& self) { return to_json(self.report); })
      .def_property_readonly("origin", [](const Loaded& self) {
        return std::const_pointer_cast<Origin>(self.origin);
      });
  py::class_<Filled>(module, "Filled")
      .def_property_readonly("report", [](const Filled& self) { return to_json(self.report); })
      .def_property_readonly("fillings", fillings_of)
      .def_readonly("device_map", &Filled::device_map)
      .def_readonly("missing", &Filled::missing)
      .def_readonly("unexpected", &Filled::unexpected);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 dictates the signature.
void translate_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_python_error(error);
  }
}

void define_module(py::module_& module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::register_local_exception_translator(translate_error);
  module.attr("VERSION") = TPLOAD_VERSION;
  module.attr("TORCH_VERSION") = TPLOAD_TORCH_VERSION;
  module.attr("DEFAULT_TIMEOUT") = Options().timeout;
  module.attr("REPEATABLE") = repeatable_by_option();
  define_results(module);
  py::class_<Job>(module, "Job")
      .def("load", load, WithoutGil())
      .def("fill", fill)
      .def("save", save);
  module.def("run", run);
  module.def("end_mpi", end_mpi, WithoutGil());
  module.def("disconnect", drop_kept_nccl, WithoutGil());
  module.def("plan", plan_json, WithoutGil());
  module.def("inspect", inspect_json, WithoutGil());
}

}  // namespace
}  // namespace tpload

PYBIND11_MODULE(_native, module) { tpload::define_module(module); }  // NOLINT
