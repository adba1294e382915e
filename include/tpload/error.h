#pragma once

#include <stdexcept>
#include <string>

namespace tpload {

/// The values are the exit statuses of the `tpload` command.
enum class ErrorKind {
  failed = 1,       ///< The checkpoint or the run failed.
  bad_request = 2,  ///< The request is wrong, or impossible for this model.
};

/// What tpload throws. In a job, every rank gets the same kind and message.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace tpload
