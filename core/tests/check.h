// These tests are also cross-compiled and run under emulation, so they link to no framework.
#ifndef TENON_TESTS_CHECK_H_
#define TENON_TESTS_CHECK_H_

#include <string_view>

#include "base/error.h"

#define TEST(suite, name)                                                 \
  void name();                                                            \
  const bool k##name = ::tenon::testing::AddTest(#suite, #name, &(name)); \
  void name()

#define CHECK(...) ::tenon::testing::Check((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

// Checks that the statement throws an error with this code and these words.
#define CHECK_FAILS(code, words, ...) \
  CHECK(::tenon::testing::FailsWith(::tenon::Code::code, words, [&] { __VA_ARGS__; }))

namespace tenon::testing {

bool AddTest(std::string_view suite, const char* name, void (*body)());
void Check(bool holds, const char* condition, const char* file, int line);
bool Matches(const Error& error, Code code, std::string_view words);

template <typename Body>
bool FailsWith(Code code, std::string_view words, const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    return Matches(error, code, words);
  }
  return false;
}

}  // namespace tenon::testing

#endif  // TENON_TESTS_CHECK_H_
