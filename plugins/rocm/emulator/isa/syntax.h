// One instruction as LLVM's disassembler prints it, and the decoders that make it runnable.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "wave.h"

namespace isa {

// What a kernel's descriptor allocates.
struct RegisterBudget {
  int scalars;
  int first_accumulator;
  int vectors;  // With the accumulators.
};

// How an instruction sees an operand. Tables spell these as strings, the result first.
enum Type : char {
  kWord = 'u',
  kUnsigned64 = 'U',
  kSigned64 = 'I',
  kUnsigned16 = 'w',
  kSigned16 = 's',
  kDouble = 'd',
  kFloat = 'f',
  kHalf = 'h',
  kBrainFloat = 'b',
  kLaneMask = 'm',
  kNarrowFloats = 'x',  // Several in a word.
};

constexpr bool IsWide(char type) {
  return type == kUnsigned64 || type == kSigned64 || type == kDouble;
}

// A packed instruction extends a constant to 64 bits. Only the integers -16 to -1 are negative.
constexpr u32 HighWordOfConstant(u32 low) { return low >= static_cast<u32>(-16) ? ~0U : 0; }

struct Source : Operand {
  bool negate = false, absolute = false, sign_extend = false;
};

// Registers that an instruction touches. A load may overwrite those that `follows` is loading.
struct Use {
  u16 first, count;
  Queue follows;
};

class Syntax {
 public:
  Syntax(Chip chip, std::span<const u8> code, const RegisterBudget& budget);

  // Splits the text. Until then only `text` and `size` are set.
  void Parse();

  int operands() const { return static_cast<int>(operands_.size()); }
  Source ModifiedSource(int position, char type);
  Operand Get(int position, char type = kWord);
  Operand Vector(int position);
  Operand LoadResult(int position, Queue queue);
  Operand Implicit(int index, int count);

  // Each of these consumes a modifier. Any that is left over makes the instruction unknown.
  std::optional<std::string> Take(std::string_view modifier);
  bool Flag(std::string_view modifier) { return Take(modifier).has_value(); }
  i64 Number(std::string_view modifier, i64 fallback = 0);
  // Packs a list such as [1,0,1], with the first element lowest.
  u32 List(std::string_view modifier, u32 fallback = 0, int bits = 1);
  void IgnoreModifiers() { modifiers_.clear(); }
  void CheckConsumed() const;

  Chip chip;
  std::string text;
  std::string name;  // Without _e32, _e64, _sdwa or _dpp.
  bool sdwa = false, dpp = false;
  u32 size = 0;
  u32 first_word = 0;
  std::vector<Use> uses;

 private:
  bool ParseRegister(std::string_view word, Operand& out) const;

  RegisterBudget budget_;
  std::vector<std::string> operands_;
  std::vector<std::pair<std::string, std::string>> modifiers_;
};

bool RemovePrefix(std::string_view& text, std::string_view prefix);
bool RemoveSuffix(std::string_view& text, std::string_view suffix);

using Action = std::function<void(Wave&)>;

// Each returns nothing for an instruction that is not its own.
Action DecodeControl(Syntax& syntax);
Action DecodeScalar(Syntax& syntax);
Action DecodeCrossLane(Syntax& syntax);
Action DecodeVector(Syntax& syntax);
Action DecodeMatrix(Syntax& syntax);
Action DecodeMemory(Syntax& syntax);
Action DecodeLds(Syntax& syntax);

}  // namespace isa
