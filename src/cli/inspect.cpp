#include <iostream>
#include <map>

#include "cli/console.h"
#include "cli/subcommand.h"
#include "core/byte_size.h"
#include "core/lists.h"
#include "core/text.h"
#include "operations/inspect/inspect.h"
#include "placement/division.h"

namespace tpload {
namespace {

/// "model.layers.*.mlp.up_proj.weight": layers that look alike share a row.
std::string without_numbers(const std::string& name) {
  std::vector<std::string> components = split_text(name, '.');
  for (std::string& component : components) {
    if (parse_integer(component)) component = "*";
  }
  return join(components, ".");
}

std::string split_summary(const LogicalTensor& tensor) {
  if (tensor.rule < 0) return "no rule";
  if (!tensor.split) return "whole";
  const auto sections = transformed(tensor.split->sections, &Split::name);
  return cat("axis ", tensor.split->axis, ": ", printable(join(sections, " | ")));
}

Table tensor_table(const Checkpoint& checkpoint) {
  Table table{{"tensor", "count", "dtype", "shape", "split", ""}};
  std::map<std::vector<std::string>, std::pair<std::size_t, int>> row_and_count;
  for (const LogicalTensor& tensor : checkpoint.tensors) {
    const auto ties = transformed(tensor.ties, &LogicalTensor::Tie::name);
    const std::vector<std::string> row{printable(without_numbers(tensor.name)),
                                       "",
                                       cat(tensor.dtype),
                                       cat(tensor.shape),
                                       split_summary(tensor),
                                       ties.empty() ? "" : "tied to " + printable(join(ties))};
    auto& [index, count] = row_and_count.try_emplace(row, table.size(), 0).first->second;
    if (count++ == 0) table.push_back(row);
    table[index][0] = count == 1 ? printable(tensor.name) : row[0];
    table[index][1] = cat(count);
  }
  return table;
}

Table summary_table(const Checkpoint& checkpoint) {
  Table table{
      {"folder", printable(checkpoint.folder)},
      {"format", cat(checkpoint.format, ", ", counted(std::ssize(checkpoint.files), "file"),
                     ", saved at tp ", checkpoint.saved_tp)},
      {"architecture", checkpoint.model ? cat(printable(checkpoint.model->architecture.name), ", ",
                                              printable(checkpoint.layout), " layout")
                                        : "none: it loads whole, at tp 1"},
      {"dtype", checkpoint.dtype ? cat(*checkpoint.dtype, " (", checkpoint.dtype_source, ")")
                                 : "nothing to cast"},
      {"tensors", cat(checkpoint.tensors.size(), ", ", format_byte_size(checkpoint.bytes()))},
      {"tp sizes", join(workable_tp_sizes(checkpoint, {}), ", ", 16)}};
  const auto list = [&](const char* title, const std::vector<std::string>& names) {
    if (!names.empty()) table.push_back({title, printable(join(names, ", ", 6))});
  };
  list("skipped", checkpoint.skipped);
  list("missing", checkpoint.missing);
  list("also here", checkpoint.other_sets);
  return table;
}

void run_inspect(const Command& command) {
  const Checkpoint checkpoint = inspect_checkpoint(command.checkpoint, command.options);
  for (const std::string& warning : warnings_of(checkpoint)) print_warning(warning);
  if (command.flag("json")) {
    std::cout << inspection_json(checkpoint);
  } else {
    std::cout << format_table(summary_table(checkpoint)) << '\n'
              << format_table(tensor_table(checkpoint));
  }
}

}  // namespace

Subcommand inspect_subcommand() {
  return {.name = "inspect",
          .purpose = "Describe a checkpoint, from its headers alone",
          .examples =
              "  tpload inspect Llama-3.1-8B/\n"
              "  tpload inspect openai-community/gpt2 --json\n",
          .takes = options_named({"model", "layout", "overlay", "adapter"}),
          .own_options = {{"json", "", "Print JSON"}},
          .run_alone = run_inspect};
}

}  // namespace tpload
