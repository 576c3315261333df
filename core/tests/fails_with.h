#ifndef TENON_TESTS_FAILS_WITH_H_
#define TENON_TESTS_FAILS_WITH_H_

#include <doctest/doctest.h>

#include <string>
#include <string_view>

#include "base/error.h"

// Checks that the statement throws an error with this code and these words.
#define CHECK_FAILS(code, words, ...) \
  CHECK(::tenon::testing::FailsWith(::tenon::Code::code, words, [&] { __VA_ARGS__; }))

namespace tenon::testing {

template <typename Body>
bool FailsWith(Code code, std::string_view words, const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    const std::string message = error.what();
    if (error.code() == code && message.find(words) != std::string::npos) return true;
    MESSAGE("Got error ", static_cast<int>(error.code()), ": ", message);
  }
  return false;
}

}  // namespace tenon::testing

#endif  // TENON_TESTS_FAILS_WITH_H_
