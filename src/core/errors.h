#pragma once

#include <tpload/error.h>

#include <cerrno>
#include <exception>
#include <new>
#include <string>
#include <system_error>
#include <type_traits>

#include "core/text.h"

namespace tpload {

/// The checkpoint or the run is at fault.
template <class... Parts>
Error failure(const Parts&... parts) {
  return {ErrorKind::failed, cat(parts...)};
}

/// The request is at fault.
template <class... Parts>
Error refusal(const Parts&... parts) {
  return {ErrorKind::bad_request, cat(parts...)};
}

inline std::string errno_text(int code = errno) { return std::generic_category().message(code); }

/// Runs `work`, and puts "context: " before the message of any Error. `context` may be a function,
/// so that a hot loop builds the text only on failure.
template <class Context, class Work>
decltype(auto) within(const Context& context, Work&& work) {
  try {
    return work();
  } catch (const Error& error) {
    if constexpr (std::is_invocable_v<Context>) {
      throw Error(error.kind(), cat(context(), ": ", error.what()));
    } else {
      throw Error(error.kind(), cat(context, ": ", error.what()));
    }
  }
}

/// The exception being handled, as an Error. Call it inside a catch block.
inline Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return failure("out of host memory; use more ranks, or give the job more memory");
  } catch (const std::exception& error) {
    return failure(error.what());
  } catch (...) {
    return failure("unknown exception");
  }
}

}  // namespace tpload
