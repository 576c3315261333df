// A loaded code object, and its kernels.
#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "metadata.h"
#include "syntax.h"

namespace isa {

// The 64 bytes at a kernel's NAME.kd.
struct Descriptor {
  u32 lds_bytes, scratch_bytes, argument_bytes, reserved0;
  i64 entry_offset;
  std::array<u32, 5> reserved1;
  u32 resources3, resources1, resources2;
  u16 properties, preload;
  u32 reserved2;
};
static_assert(sizeof(Descriptor) == 64);

struct Argument {
  u64 offset, size;
  std::string kind;

  bool hidden() const { return kind.starts_with("hidden_"); }
};

struct Instruction {
  Action run;
  u64 address;
  u32 size;
  std::vector<Use> uses;
  std::array<Instruction*, 2> successors{};  // The next one, and where it last jumped to.
};

class CodeObject;

class Kernel {
 public:
  Kernel(const CodeObject& object, const Metadata& facts, u64 descriptor_address);

  // Decodes an instruction when it is first reached.
  Instruction& At(u64 address);
  // Says where `address` is and what is there.
  std::string Describe(u64 address) const;

  const CodeObject& object;
  std::string name;
  Descriptor descriptor;
  RegisterBudget budget;
  u64 entry;
  u64 argument_bytes, most_threads;
  std::vector<Argument> arguments;
  std::vector<u64> required_threads;

 private:
  std::unordered_map<u64, Instruction> instructions_;
};

struct WrongChip : Fault {
  using Fault::Fault;
};

class CodeObject {
 public:
  // As with HIP, the file's own headers say how long it is.
  CodeObject(const u8* file, Chip chip, int device);

  Kernel* Find(const std::string& name);
  // The executable bytes from `address` on. There may be none.
  std::span<const u8> Code(u64 address) const;
  const Region& image() const { return *image_->operator->(); }

  const Chip chip;
  const int device;

 private:
  void LoadSegments(const u8* file);
  std::map<std::string, u64> Link(const u8* file) const;

  std::unique_ptr<Allocation> image_;
  std::vector<std::pair<u64, u64>> executable_;  // Offsets and sizes.
  std::map<std::string, Kernel> kernels_;
};

struct Launch {
  std::array<u32, 3> groups, threads;
  u32 dynamic_lds_bytes;
  std::vector<u8> arguments;
  bool finds_races;
};

// Runs every workgroup in turn. Only one thread may be in here at a time.
void Run(Kernel& kernel, const Launch& launch);

}  // namespace isa
