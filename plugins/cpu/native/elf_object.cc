#include "elf_object.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>

#include "code_memory.h"
#include "instruction_set.h"
#include "tenon/guard.h"

namespace tenon::cpu {
namespace {

using Bytes = std::span<const std::byte>;

constexpr uint16_t kMachine = kArchitecture == "x86_64" ? EM_X86_64 : EM_AARCH64;
constexpr size_t kMaxAlignment = 4096;

void Require(bool condition, const char* fault) {
  if (!condition) driver::Reject(std::string("Cannot load a code object: ") + fault);
}

Bytes Slice(Bytes bytes, uint64_t offset, uint64_t size) {
  Require(offset <= bytes.size() && size <= bytes.size() - offset, "it is cut short or damaged");
  return bytes.subspan(offset, size);
}

Bytes Contents(Bytes bytes, const Elf64_Shdr& header) {
  return Slice(bytes, header.sh_offset, header.sh_size);
}

// Copies, because the caller's bytes need not be aligned.
template <typename Entry>
std::vector<Entry> ReadTable(Bytes table) {
  Require(table.size() % sizeof(Entry) == 0, "a table ends inside an entry");
  std::vector<Entry> entries(table.size() / sizeof(Entry));
  if (!entries.empty()) std::memcpy(entries.data(), table.data(), table.size());
  return entries;
}

std::string_view ReadName(Bytes strings, size_t offset) {
  const std::string_view text(reinterpret_cast<const char*>(strings.data()), strings.size());
  const size_t end = text.find('\0', offset);
  Require(end != std::string_view::npos, "a name lies outside its string table");
  return text.substr(offset, end - offset);
}

Elf64_Ehdr ReadHeader(Bytes bytes) {
  Require(bytes.size() >= SELFMAG && std::memcmp(bytes.data(), ELFMAG, SELFMAG) == 0,
          "it is not an ELF file");
  const Elf64_Ehdr header = ReadTable<Elf64_Ehdr>(Slice(bytes, 0, sizeof(Elf64_Ehdr))).front();
  Require(header.e_ident[EI_CLASS] == ELFCLASS64 && header.e_ident[EI_DATA] == ELFDATA2LSB,
          "it is not 64-bit and little-endian");
  Require(header.e_type == ET_REL, "it is not relocatable");
  Require(header.e_machine == kMachine, "it was compiled for another architecture");
  Require(header.e_shentsize == sizeof(Elf64_Shdr) && header.e_shstrndx < header.e_shnum,
          "its section table is damaged");
  return header;
}

ElfObject::Section ReadSection(Bytes bytes, const Elf64_Shdr& header, std::string_view name) {
  // Nothing unwinds through a kernel.
  if ((header.sh_flags & SHF_ALLOC) == 0 || header.sh_type == SHT_NOTE || name == ".eh_frame") {
    return {};
  }
  Require((header.sh_flags & SHF_TLS) == 0, "thread-local data is not supported");
  Require(header.sh_type == SHT_PROGBITS || header.sh_type == SHT_NOBITS,
          "only sections of code and data are supported");
  const size_t alignment = std::max<size_t>(header.sh_addralign, 1);
  Require(std::has_single_bit(alignment) && alignment <= kMaxAlignment,
          "a section's alignment is not a power of two up to 4096");
  Require(header.sh_size <= CodeMemory::kMaxBytes, "a section is larger than 1 GiB");
  const bool writable = (header.sh_flags & SHF_WRITE) != 0;
  const bool executable = (header.sh_flags & SHF_EXECINSTR) != 0;
  Require(!writable || !executable, "a section is both writable and executable");
  Require(writable || header.sh_type != SHT_NOBITS, "a read-only section has no contents");
  return {.contents = header.sh_type == SHT_NOBITS ? Bytes{} : Contents(bytes, header),
          .size = header.sh_size,
          .alignment = alignment,
          .loaded = true,
          .writable = writable,
          .executable = executable};
}

}  // namespace

ElfObject::ElfObject(Bytes bytes) : bytes_(bytes) {
  const Elf64_Ehdr file = ReadHeader(bytes);
  const auto headers =
      ReadTable<Elf64_Shdr>(Slice(bytes, file.e_shoff, file.e_shnum * sizeof(Elf64_Shdr)));
  const Bytes names = Contents(bytes, headers[file.e_shstrndx]);
  for (const Elf64_Shdr& header : headers) {
    sections_.push_back(ReadSection(bytes, header, ReadName(names, header.sh_name)));
  }
  Require(!sections_[SHN_UNDEF].loaded, "its section table is damaged");
  for (const Elf64_Shdr& header : headers) {
    if (header.sh_type == SHT_SYMTAB) ReadSymbols(header, headers);
  }
  for (const Elf64_Shdr& header : headers) {
    Require(header.sh_type != SHT_REL, "relocations without addends are not supported");
    if (header.sh_type == SHT_RELA) ReadRelocations(header);
  }
}

void ElfObject::ReadSymbols(const Elf64_Shdr& table, const std::vector<Elf64_Shdr>& headers) {
  Require(symbols_.empty() && table.sh_link < headers.size(), "its symbol table is damaged");
  const Bytes names = Contents(bytes_, headers[table.sh_link]);
  for (const Elf64_Sym& entry : ReadTable<Elf64_Sym>(Contents(bytes_, table))) {
    const int type = ELF64_ST_TYPE(entry.st_info);
    const size_t section = type == STT_FILE ? SHN_UNDEF : entry.st_shndx;
    Require(section < sections_.size(), "a symbol is common, absolute or in no section");
    const Section& home = sections_[section];
    Require(!home.loaded || entry.st_value <= home.size, "a symbol lies outside its section");
    symbols_.push_back(
        {.name = ReadName(names, entry.st_name),
         .section = section,
         .offset = entry.st_value,
         .global = ELF64_ST_BIND(entry.st_info) != STB_LOCAL,
         .function = type == STT_FUNC && home.executable && entry.st_value < home.size});
  }
}

void ElfObject::ReadRelocations(const Elf64_Shdr& table) {
  Require(table.sh_info < sections_.size(), "relocations apply to no section");
  if (!sections_[table.sh_info].loaded) return;
  for (const Elf64_Rela& entry : ReadTable<Elf64_Rela>(Contents(bytes_, table))) {
    const auto type = static_cast<uint32_t>(ELF64_R_TYPE(entry.r_info));
    const size_t symbol = ELF64_R_SYM(entry.r_info);
    if (type == 0) continue;  // "none" on both architectures
    Require(symbol < symbols_.size(), "a relocation names no symbol");
    const size_t home = symbols_[symbol].section;
    Require(home == SHN_UNDEF || sections_[home].loaded,
            "a relocation refers to a section that is not loaded");
    relocations_.push_back({table.sh_info, entry.r_offset, symbol, type, entry.r_addend});
  }
}

}  // namespace tenon::cpu
