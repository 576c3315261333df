// These tests are also cross-compiled and run under emulation, so they link to no framework.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "tenon/guard.h"

#define CHECK(...) ::tenon::cpu::Check((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

namespace tenon::cpu {

inline void Check(bool holds, const char* condition, const char* file, int line) {
  if (holds) return;
  static_cast<void>(std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition));
  std::abort();
}

template <typename Body>
bool FailsWith(TenonStatus status, std::string_view words, Body body) {
  try {
    body();
  } catch (const driver::Error& error) {
    return error.status() == status &&
           std::string_view(error.what()).find(words) != std::string_view::npos;
  }
  return false;
}

}  // namespace tenon::cpu
