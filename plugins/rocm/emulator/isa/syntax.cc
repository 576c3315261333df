#include "syntax.h"

#include <dlfcn.h>

#include <cctype>
#include <cstdlib>

#include "floats.h"

namespace isa {
namespace {

// LLVM's C API. The library is large, so it is opened when the first kernel runs.
class Disassembler {
 public:
  Disassembler() : library_(dlopen("libLLVM.so.22.1", RTLD_LAZY | RTLD_LOCAL)) {
    if (library_ == nullptr) throw Fault(std::string("no disassembler: ") + dlerror());
    for (const char* part : {"TargetInfo", "TargetMC", "Disassembler"}) {
      Function<void()>(std::string("LLVMInitializeAMDGPU") + part)();
    }
    auto* create =
        Function<void*(const char*, const char*, void*, int, void*, void*)>("LLVMCreateDisasmCPU");
    for (const Chip chip : {Chip::kGfx942, Chip::kGfx950}) {
      contexts_.at(static_cast<int>(chip)) =
          create("amdgcn-amd-amdhsa", Name(chip), nullptr, 0, nullptr, nullptr);
    }
    print_ = Function<Print>("LLVMDisasmInstruction");
  }

  // Returns the instruction's size, or 0.
  size_t Disassemble(Chip chip, std::span<const u8> code, std::string& text) const {
    std::array<char, 256> line{};
    const size_t size = print_(contexts_.at(static_cast<int>(chip)), code.data(), code.size(), 0,
                               line.data(), line.size());
    text = line.data() + std::strspn(line.data(), " \t");
    return size;
  }

 private:
  using Print = size_t(void*, const u8*, u64, u64, char*, size_t);

  template <class Signature>
  Signature* Function(const std::string& name) const {
    void* found = dlsym(library_, name.c_str());
    if (found == nullptr) throw Fault("LLVM lacks " + name);
    return reinterpret_cast<Signature*>(found);
  }

  void* library_;
  std::array<void*, 2> contexts_{};
  Print* print_;
};

// Splits at the spaces that are outside brackets.
std::vector<std::string_view> Words(std::string_view text) {
  std::vector<std::string_view> words;
  size_t start = 0;
  int depth = 0;
  for (size_t at = 0; at <= text.size(); ++at) {
    const char letter = at < text.size() ? text[at] : ' ';
    depth += static_cast<int>(letter == '(') - static_cast<int>(letter == ')');
    if (letter != ' ' || depth != 0) continue;
    if (at > start) words.push_back(text.substr(start, at - start));
    start = at + 1;
  }
  return words;
}

bool Unwrap(std::string_view& text, std::string_view open, std::string_view close) {
  return RemovePrefix(text, open) && RemoveSuffix(text, close);
}

u64 FloatConstant(double value, char type) {
  const auto narrow = static_cast<float>(value);
  if (IsWide(type)) return std::bit_cast<u64>(value);
  if (type == kHalf) return ToHalf(narrow);
  if (type == kBrainFloat) return AsBits(narrow) >> 16;
  if (type == kNarrowFloats) throw Fault("a float constant is not emulated here");
  return AsBits(narrow);
}

u64 Constant(const std::string& word, char type) {
  if (word == "src_shared_base") return kSharedAperture;
  if (word == "src_private_base") return kPrivateAperture;
  char* end = nullptr;
  if (word.find('.') != std::string::npos) {
    // Not strtod, which follows the locale.
    const double sign = word[0] == '-' ? -1 : 1;
    if (word.starts_with("0.159")) return FloatConstant(0.15915494309189532, type);
    const double whole = std::abs(std::strtol(word.c_str(), &end, 10));
    return FloatConstant(sign * (word.ends_with(".5") ? whole + 0.5 : whole), type);
  }
  const u64 value = std::strtoull(word.c_str(), &end, 0);
  if (*end != '\0') throw Fault("unknown operand " + word);
  // A literal has 32 bits, and is printed in hexadecimal.
  if (word.starts_with("0x") && value >> 32 == 0) {
    if (type == kDouble) return value << 32;
    if (type == kSigned64) return static_cast<i64>(static_cast<i32>(value));
  }
  return IsWide(type) || type == kLaneMask ? value : static_cast<u32>(value);
}

}  // namespace

bool RemovePrefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

bool RemoveSuffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

Syntax::Syntax(Chip chip, std::span<const u8> code, const RegisterBudget& budget)
    : chip(chip), first_word(Read<u32>(code.data())), budget_(budget) {
  static const Disassembler disassembler;
  size = disassembler.Disassemble(chip, code, text);
  if (size == 0) text = ".long " + Hex(first_word);
}

void Syntax::Parse() {
  if (size == 0) throw Fault(std::string("unknown opcode: it is no instruction of ") + Name(chip));
  if (text.find("/*") != std::string::npos) throw Fault("LLVM finds an operand invalid");
  const std::vector<std::string_view> words = Words(text);
  std::string_view mnemonic = words.at(0);
  sdwa = RemoveSuffix(mnemonic, "_sdwa");
  dpp = RemoveSuffix(mnemonic, "_dpp");
  if (!RemoveSuffix(mnemonic, "_e32")) RemoveSuffix(mnemonic, "_e64");
  name = mnemonic;
  bool operand_follows = true;
  for (std::string_view word : std::span(words).subspan(1)) {
    if (operand_follows) {
      operand_follows = RemoveSuffix(word, ",");
      operands_.emplace_back(word);
    } else {
      const size_t colon = std::min(word.find(':'), word.size());
      modifiers_.emplace_back(word.substr(0, colon), word.substr(std::min(colon + 1, word.size())));
    }
  }
}

bool Syntax::ParseRegister(std::string_view word, Operand& out) const {
  if (word == "m0") {
    out = {Operand::kScalar, 1, kM0};
    return true;
  }
  for (const auto& [pair, index] :
       {std::pair{"vcc", kVcc}, {"exec", kExec}, {"flat_scratch", kFlatScratch}}) {
    if (!RemovePrefix(word, pair)) continue;
    out = {Operand::kScalar, static_cast<u8>(word.empty() ? 2 : 1),
           static_cast<u16>(word == "_hi" ? index + 1 : index)};
    return true;
  }
  const char file = word[0];
  if (word.size() < 2 || std::strchr("sva", file) == nullptr) return false;
  const bool range = word[1] == '[';
  if (!range && std::isdigit(word[1]) == 0) return false;
  const std::string numbers(word.substr(range ? 2 : 1));
  const int first = std::stoi(numbers);
  const int last = range ? std::stoi(numbers.substr(numbers.find(':') + 1)) : first;
  const int base = file == 'a' ? budget_.first_accumulator : 0;
  const int allocated = file == 's'   ? budget_.scalars
                        : file == 'a' ? budget_.vectors - base
                                      : std::min(budget_.first_accumulator, budget_.vectors);
  if (last >= allocated) {
    throw Fault(std::string(word) + " is beyond the " + std::to_string(allocated) +
                " registers of its kind that the descriptor allocates");
  }
  out = {file == 's' ? Operand::kScalar : Operand::kVector, static_cast<u8>(last - first + 1),
         static_cast<u16>(base + first)};
  return true;
}

Source Syntax::ModifiedSource(int position, char type) {
  if (position >= operands()) throw Fault("unknown form: an operand is missing");
  std::string_view word = operands_[position];
  Source source;
  source.sign_extend = Unwrap(word, "sext(", ")");
  source.negate = Unwrap(word, "neg(", ")") ||
                  (word.size() > 1 && std::isdigit(word[1]) == 0 && RemovePrefix(word, "-"));
  source.absolute = Unwrap(word, "|", "|");
  if (ParseRegister(word, source)) {
    uses.push_back({static_cast<u16>(source.Id()), source.count, kQueues});
  } else if (word != "off") {
    source.kind = Operand::kConstant;
    source.value = Constant(std::string(word), type);
  }
  return source;
}

Operand Syntax::Get(int position, char type) {
  const Source source = ModifiedSource(position, type);
  if (source.negate || source.absolute || source.sign_extend) {
    throw Fault("unknown modifier on " + operands_[position]);
  }
  return source;
}

Operand Syntax::Vector(int position) {
  const Operand operand = Get(position);
  if (operand.kind != Operand::kVector) throw Fault("unknown form: a vector register is needed");
  return operand;
}

Operand Syntax::LoadResult(int position, Queue queue) {
  const Operand result = Vector(position);
  uses.back().follows = queue;
  return result;
}

Operand Syntax::Implicit(int index, int count) {
  uses.push_back({static_cast<u16>(index), static_cast<u16>(count), kQueues});
  return {Operand::kScalar, static_cast<u8>(count), static_cast<u16>(index)};
}

std::optional<std::string> Syntax::Take(std::string_view modifier) {
  for (auto at = modifiers_.begin(); at != modifiers_.end(); ++at) {
    if (at->first != modifier) continue;
    std::string value = std::move(at->second);
    modifiers_.erase(at);
    return value;
  }
  return std::nullopt;
}

i64 Syntax::Number(std::string_view modifier, i64 fallback) {
  const auto value = Take(modifier);
  return value ? std::stoll(*value, nullptr, 0) : fallback;
}

u32 Syntax::List(std::string_view modifier, u32 fallback, int bits) {
  const auto value = Take(modifier);
  if (!value) return fallback;
  u32 packed = 0;
  for (size_t at = 1; at < value->size(); at += 2) packed |= ((*value)[at] - '0') << at / 2 * bits;
  return packed;
}

void Syntax::CheckConsumed() const {
  if (!modifiers_.empty()) throw Fault("unknown modifier " + modifiers_.front().first);
}

}  // namespace isa
