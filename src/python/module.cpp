// tpload._native. It links neither LibTorch nor MPI: python/tpload deals with torch's objects.

#include <tpload/plan.h>

#include <atomic>

#include "device/cast.h"
#include "device/host_memory.h"
#include "job/launcher.h"
#include "job/runtimes.h"
#include "operations/inspect/architecture_view.h"
#include "operations/inspect/inspect.h"
#include "operations/load/model_description.h"
#include "operations/transfer/transfer.h"
#include "pipeline/option_table.h"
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

void run(const nb::object& link, bool use_launcher, double timeout, const nb::object& on_progress,
         const nb::object& work, const std::string& aftermath) {
  ++unsuccessful_jobs;
  std::unique_ptr<Peers> peers;
  if (!link.is_none()) peers = connect_group(link);
  if (use_launcher) peers = connect_launcher(timeout);
  const auto tell_progress = [&](const Progress& progress) {
    in_python([&] { on_progress(progress.phase, progress.bytes_done, progress.bytes_total); });
  };
  without_gil([&] {
    Job job(std::move(peers), timeout, {.on_progress = tell_progress, .aftermath = aftermath});
    job.run([&] { in_python([&] { work(nb::cast(&job, nb::rv_policy::reference)); }); });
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

Loaded load(Job& job, const nb::bytes& checkpoint, const Settings& settings) {
  const std::string path = from_bytes(checkpoint);
  const Options options = to_options(settings);
  return without_gil([&] { return load_weights(job, path, options, python_caller()); });
}

std::string describe_json(Job& job, const nb::bytes& checkpoint, const Settings& settings) {
  const std::string path = from_bytes(checkpoint);
  const Options options = to_options(settings);
  return without_gil([&] { return describe_model(job, path, options); });
}

Filled fill(Job& job, const nb::bytes& checkpoint, const Settings& settings,
            const nb::object& recipient) {
  const Recipient model = to_recipient(recipient);
  const std::string path = from_bytes(checkpoint);
  const Options options = to_options(settings);
  return without_gil([&] { return fill_recipient(job, path, options, model, python_caller()); });
}

Transferred transfer(Job& job, const nb::object& given, const Settings& settings,
                     const nb::object& recipient) {
  Party party{.source = to_slots(given.attr("source")),
              .config = nb::cast<std::string>(given.attr("config")),
              .owner = share(given),
              .goes_on = nb::cast<bool>(given.attr("goes_on")),
              .is_engine = nb::cast<bool>(given.attr("is_engine"))};
  if (const nb::object origin = given.attr("origin"); !origin.is_none())
    party.origin = nb::cast<std::shared_ptr<Origin>>(origin);
  if (!recipient.is_none()) party.target = to_recipient(recipient);
  const Options options = to_options(settings);
  return without_gil([&] { return transfer_weights(job, party, options, python_caller()); });
}

std::vector<std::string> save(Job& job, const Origin& origin, const nb::object& slots,
                              const nb::bytes& folder, const Settings& settings, bool force) {
  const std::vector<Slot> tensors = to_slots(slots);
  const std::string path = from_bytes(folder);
  const Options options = to_options(settings);
  return without_gil(
      [&] { return save_weights(job, origin, tensors, path, options, force, python_caller()); });
}

std::string plan_json(const nb::bytes& checkpoint, const Settings& settings) {
  const std::string path = from_bytes(checkpoint);
  const Options options = to_options(settings);
  return without_gil([&] { return to_json(plan(path, options)); });
}

std::string inspect_json(const nb::bytes& checkpoint, const Settings& settings) {
  const std::string path = from_bytes(checkpoint);
  const Options options = to_options(settings);
  return without_gil([&] { return inspection_json(inspect_checkpoint(path, options)); });
}

int64_t staging_bytes(const Settings& settings) { return to_options(settings).staging; }

void advise_huge_pages(std::uintptr_t address, int64_t bytes) {
  prefer_huge_pages(reinterpret_cast<std::byte*>(address), bytes);
}

std::map<std::string_view, bool> repeatable_by_option() {
  std::map<std::string_view, bool> options;
  for (const OptionSpec& spec : option_specs()) options.emplace(spec.name, spec.repeatable);
  return options;
}

nb::list take_tensors(Loaded& loaded) {
  nb::list tensors;
  for (const OwnedTensor& tensor : std::exchange(loaded.tensors, {}))
    tensors.append(to_python(tensor));
  return tensors;
}

nb::list fillings_of(const Filled& filled) {
  nb::list fillings;
  for (const auto& filling : filled.fillings)
    fillings.append(filling ? nb::object(nb::make_tuple(filling->first, info(filling->second).name))
                            : nb::object(nb::none()));
  return fillings;
}

void define_results(nb::module_& module) {
  nb::class_<Origin>(module, "Origin");  // NOLINT(bugprone-unused-raii)
  nb::class_<Loaded>(module, "Loaded")
      .def("take_tensors", take_tensors)
      .def_ro("device_map", &Loaded::device_map)
      .def_prop_ro("report", [](const Loaded& self) { return to_json(self.report); })
      .def_prop_ro("origin",
                   [](const Loaded& self) { return std::const_pointer_cast<Origin>(self.origin); });
  nb::class_<Filled>(module, "Filled")
      .def_prop_ro("report", [](const Filled& self) { return to_json(self.report); })
      .def_prop_ro("fillings", fillings_of)
      .def_ro("device_map", &Filled::device_map)
      .def_ro("missing", &Filled::missing)
      .def_ro("unexpected", &Filled::unexpected);
  nb::class_<Transferred>(module, "Transferred")
      .def_ro("filled", &Transferred::filled)
      .def_ro("someone_goes_on", &Transferred::someone_goes_on);
}

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_python_error(error);
  }
}

void define_module(nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::register_exception_translator(translate_error);
  // Weights that a daemon thread still holds at exit would be listed on stderr.
  nb::set_leak_warnings(false);
  module.attr("VERSION") = TPLOAD_VERSION;
  module.attr("FP64_ROUNDING_PROBE") = kFp64RoundingProbe;
  module.attr("DEFAULT_TIMEOUT") = Options().timeout;
  module.attr("TARGETS_UNTOUCHED") = kTargetsUntouched;
  module.attr("TARGETS_WRITTEN") = kTargetsWritten;
  module.attr("REPEATABLE") = repeatable_by_option();
  define_results(module);
  nb::class_<Job>(module, "Job")
      .def("load", load)
      .def("describe_model", describe_json)
      .def("fill", fill)
      .def("transfer", transfer, nb::arg(), nb::arg(), nb::arg().none())
      .def("save", save);
  module.def("set_fp64_rounds_once", set_fp64_rounds_once);
  module.def("forgo_gpus", forgo_gpus);
  module.def("run", run, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def("end_mpi", end_mpi, WithoutGil());
  module.def("disconnect", drop_what_is_kept, WithoutGil());
  module.def("staging_bytes", staging_bytes);
  module.def("prefer_huge_pages", advise_huge_pages);
  module.def("plan", plan_json);
  module.def("inspect", inspect_json);
  module.def("outlines", outlines_json);
  module.def("unroll", unrolled_json);
}

}  // namespace
}  // namespace tpload

NB_MODULE(_native, module) { tpload::define_module(module); }  // NOLINT
