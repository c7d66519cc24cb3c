#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "flexattn/error.h"

namespace flexattn::test {

// Whether `call` throws an Error with `code`, whose message contains each of `words`.
inline testing::AssertionResult fails_with(ErrorCode code, const std::vector<std::string>& words,
                                           const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    const std::string message = error.what();
    if (error.code() != code) {
      return testing::AssertionFailure() << "the code is " << static_cast<int>(error.code())
                                         << ", not " << static_cast<int>(code) << ": " << message;
    }
    for (const std::string& word : words) {
      if (message.find(word) == std::string::npos) {
        return testing::AssertionFailure() << '"' << word << "\" is not in: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

inline testing::AssertionResult is_refused(const std::vector<std::string>& words,
                                           const std::function<void()>& call) {
  return fails_with(ErrorCode::invalid_argument, words, call);
}

}  // namespace flexattn::test
