#pragma once

#include <stdexcept>
#include <string>

#include "flexattn/export.h"

namespace flexattn {

/// The kind of a failure. The numbers are stable.
enum class ErrorCode {
  invalid_argument = 1,  ///< A shape, dtype, length, index or option is wrong.
  bad_expression = 2,    ///< A mod does not parse, or its types do not fit.
  mod_fault = 3,         ///< A mod used an out-of-range table read or a zero integer divisor.
  limit_exceeded = 4,    ///< The input is past a documented limit.
  out_of_memory = 5,     ///< An allocation failed.
  unsupported = 6,       ///< No backend, or not the requested one, can do this.
  bad_file = 7,          ///< A file cannot be read or written, or its content is inconsistent.
  cache_full = 8,        ///< A KvCache has too few free pages.
  device_failure = 9,    ///< The GPU's driver or compiler, or MPI, reported an error.
};

/// The only exception that the library throws. The library stays usable after any of them.
class FLEXATTN_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  /// The kind of failure. `what()` shows the offending values.
  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace flexattn
