// The functions that kernels may call.
#pragma once

#include <cstdint>
#include <string_view>
#include <unordered_map>

#include "instruction_set.h"

namespace tenon::cpu {

using SymbolTable = std::unordered_map<std::string_view, uintptr_t>;

SymbolTable RuntimeSymbols(const InstructionSet& instruction_set);

}  // namespace tenon::cpu
