#pragma once

#include <cstdlib>
#include <iostream>

#include "../unit/store/memory_store.h"
#include "formats/file_contents.h"

namespace tpload {

/// Each fuzzer defines this. It may throw an Error; any other exception is a finding.
void fuzz(std::string_view input);

inline void require(bool holds, std::string_view rule) {
  if (holds) return;
  std::cerr << "broken rule: " << rule << '\n';
  std::abort();
}

template <class Work>
void allow_refusal(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    // `printable` also drops what looks like a URL's query, which is harmless on a terminal.
    std::string message = error.what();
    std::ranges::replace(message, '/', '|');
    // The lines of a list are indented.
    for (std::size_t at = 0; (at = message.find("\n  ", at)) != std::string::npos;)
      message[at] = ' ';
    if (printable(message) != message)
      require(false, "an error is safe on a terminal, unlike: " + printable(message));
  }
}

/// The part of `input` before the next zero byte, which it takes off.
inline std::string take_part(std::string_view& input) {
  std::string part(input.substr(0, input.find('\0')));
  input.remove_prefix(std::min(part.size() + 1, input.size()));
  return part;
}

inline void require_inside(const FileContents& contents, Range bytes) {
  for (const auto& [name, view] : contents.tensors) {
    require(checked_bytes(view.box.shape, view.dtype) == view.bytes(), "no size overflows");
    require(view.offset >= bytes.begin && view.byte_range().end <= bytes.end,
            "a tensor lies inside its data");
  }
}

}  // namespace tpload

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  tpload::allow_refusal([&] { tpload::fuzz({data, size}); });
  return 0;
}
