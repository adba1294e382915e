#pragma once

#include <tpload/options.h>

#include <span>
#include <string_view>

namespace tpload {

/// One member of Options, as text. The command line and config files are built from these.
struct OptionSpec {
  enum class Group : std::uint8_t { placement, devices, run };

  Group group;
  std::string_view name;        ///< Without the dashes.
  std::string_view value_name;  ///< Empty for a flag, which is set from "true" or "false".
  std::string_view help;

  /// Throws on a bad value. For a repeatable option, it adds one.
  std::function<void(Options& options, const std::string& value)> set;

  /// The value, for an option that all ranks must share; else null.
  std::function<std::string(const Options& options)> shared;

  bool repeatable = false;
};

std::span<const OptionSpec> option_specs();

/// The place of `text` among `choices`, such as "auto|always|never". Refuses any other.
int choice_index(const std::string& text, std::string_view choices);

bool is_on(const std::string& text);

/// Refuses values out of range, which a C++ caller can set directly.
void validate(const Options& options);

}  // namespace tpload
