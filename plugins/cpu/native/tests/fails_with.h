#pragma once

#include <string_view>

#include "tenon/guard.h"

namespace tenon::cpu {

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
