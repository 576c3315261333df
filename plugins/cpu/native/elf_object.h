// A checked view of one relocatable ELF object for this machine.
#pragma once

#include <elf.h>

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

namespace tenon::cpu {

// Once it is constructed, every index and offset that it hands out is in range, except for the
// offset of a relocation, whose width it does not know.
class ElfObject {
 public:
  struct Section {
    std::span<const std::byte> contents;  // empty if it is all zeros
    size_t size = 0;
    size_t alignment = 1;
    bool loaded = false;
    bool writable = false;
    bool executable = false;
  };

  struct Symbol {
    std::string_view name;
    size_t section;  // SHN_UNDEF if another object or the runtime defines it
    size_t offset;
    bool global;
    bool function;
  };

  struct Relocation {
    size_t section;  // always a loaded one
    size_t offset;
    size_t symbol;
    uint32_t type;
    int64_t addend;
  };

  // `bytes` must outlive the object.
  explicit ElfObject(std::span<const std::byte> bytes);

  [[nodiscard]] const std::vector<Section>& sections() const { return sections_; }
  [[nodiscard]] const std::vector<Symbol>& symbols() const { return symbols_; }
  [[nodiscard]] const std::vector<Relocation>& relocations() const { return relocations_; }

 private:
  void ReadSymbols(const Elf64_Shdr& table, const std::vector<Elf64_Shdr>& headers);
  void ReadRelocations(const Elf64_Shdr& table);

  std::span<const std::byte> bytes_;
  std::vector<Section> sections_;
  std::vector<Symbol> symbols_;
  std::vector<Relocation> relocations_;
};

}  // namespace tenon::cpu
