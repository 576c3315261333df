#include "code_object.h"

#include <elf.h>

namespace isa {
namespace {

constexpr int kAmdGpuMachine = 224, kHsaAbi = 64, kMetadataNote = 32;
constexpr u32 kAbsolute64 = 3, kRelative64 = 13;

template <class T>
std::vector<T> Table(const u8* file, u64 offset, u64 count) {
  std::vector<T> rows(count);
  for (u64 at = 0; at < count; ++at) rows[at] = Read<T>(file + offset + at * sizeof(T));
  return rows;
}

std::vector<Elf64_Phdr> Segments(const u8* file) {
  const auto header = Read<Elf64_Ehdr>(file);
  return Table<Elf64_Phdr>(file, header.e_phoff, header.e_phnum);
}

void CheckHeader(const u8* file, Chip chip) {
  if (std::strncmp(reinterpret_cast<const char*>(file), ELFMAG, SELFMAG) != 0) {
    throw Fault("it is not an ELF file");
  }
  const auto header = Read<Elf64_Ehdr>(file);
  if (header.e_machine != kAmdGpuMachine || header.e_ident[EI_OSABI] != kHsaAbi) {
    throw Fault("it is not for amdgcn-amd-amdhsa");
  }
  if (header.e_type != ET_DYN) throw Fault("it is not linked");
  // The chips run with XNACK off and SRAM ECC on. A feature is 1 for either, 2 for off, 3 for on.
  if (Field(header.e_flags, 0, 8) != (chip == Chip::kGfx942 ? 0x4c : 0x4f) ||
      Field(header.e_flags, 8, 2) == 3 || Field(header.e_flags, 10, 2) == 2) {
    throw WrongChip(std::string("it is not for ") + Name(chip) + ":sramecc+:xnack-");
  }
}

Metadata FindMetadata(const u8* file) {
  for (const Elf64_Phdr& segment : Segments(file)) {
    if (segment.p_type != PT_NOTE) continue;
    for (u64 at = 0; at + sizeof(Elf64_Nhdr) <= segment.p_filesz;) {
      const auto note = Read<Elf64_Nhdr>(file + segment.p_offset + at);
      at += sizeof note + RoundUp(note.n_namesz, 4);
      if (note.n_type == kMetadataNote && at + note.n_descsz <= segment.p_filesz) {
        std::span bytes(file + segment.p_offset + at, note.n_descsz);
        return Metadata::Parse(bytes);
      }
      at += RoundUp(note.n_descsz, 4);
    }
  }
  throw Fault("it has no metadata note");
}

}  // namespace

CodeObject::CodeObject(const u8* file, Chip chip, int device) : chip(chip), device(device) {
  CheckHeader(file, chip);
  LoadSegments(file);
  const std::map<std::string, u64> symbols = Link(file);
  const Metadata metadata = FindMetadata(file);
  for (const Metadata& facts : metadata["amdhsa.kernels"].items) {
    const auto symbol = symbols.find(facts[".symbol"].text);
    if (symbol == symbols.end()) throw Fault("it has no dynamic symbol " + facts[".symbol"].text);
    if (!image().Holds(symbol->second, sizeof(Descriptor)) || symbol->second % 64 != 0) {
      throw Fault(symbol->first + " is misplaced");
    }
    kernels_.try_emplace(facts[".name"].text, *this, facts, symbol->second);
  }
}

void CodeObject::LoadSegments(const u8* file) {
  std::vector<Elf64_Phdr> segments = Segments(file);
  std::erase_if(segments, [](const Elf64_Phdr& segment) { return segment.p_type != PT_LOAD; });
  u64 size = 0;
  for (const Elf64_Phdr& segment : segments) {
    if (segment.p_filesz > segment.p_memsz || (segment.p_vaddr | segment.p_memsz) >> 32 != 0) {
      throw Fault("a segment's size is wrong");
    }
    size = std::max(size, segment.p_vaddr + segment.p_memsz);
  }
  if (size == 0) throw Fault("it has no segment to load");
  image_ = std::make_unique<Allocation>(size, device);
  for (const Elf64_Phdr& segment : segments) {
    u8* to = image().bytes + segment.p_vaddr;
    std::memset(to, 0, segment.p_memsz);
    std::memcpy(to, file + segment.p_offset, segment.p_filesz);
    if ((segment.p_flags & PF_X) != 0) executable_.emplace_back(segment.p_vaddr, segment.p_memsz);
  }
}

// Applies the dynamic relocations, and returns the addresses of the dynamic symbols.
std::map<std::string, u64> CodeObject::Link(const u8* file) const {
  const auto header = Read<Elf64_Ehdr>(file);
  const auto sections = Table<Elf64_Shdr>(file, header.e_shoff, header.e_shnum);
  const u64 base = image().address;
  std::vector<Elf64_Sym> symbols;
  std::map<std::string, u64> addresses;
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type != SHT_DYNSYM) continue;
    symbols = Table<Elf64_Sym>(file, section.sh_offset, section.sh_size / sizeof(Elf64_Sym));
    const char* names =
        reinterpret_cast<const char*>(file) + sections.at(section.sh_link).sh_offset;
    for (const Elf64_Sym& symbol : symbols) {
      const std::string name = names + symbol.st_name;
      if (name.empty()) continue;
      if (symbol.st_shndx == SHN_UNDEF) throw Fault("it needs the undefined symbol " + name);
      addresses[name] = base + symbol.st_value;
    }
  }
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type != SHT_RELA || (section.sh_flags & SHF_ALLOC) == 0) continue;
    for (const Elf64_Rela& relocation :
         Table<Elf64_Rela>(file, section.sh_offset, section.sh_size / sizeof(Elf64_Rela))) {
      const u32 type = ELF64_R_TYPE(relocation.r_info);
      if ((type != kAbsolute64 && type != kRelative64) ||
          !image().Holds(base + relocation.r_offset, 8)) {
        throw Fault("it has a relocation of type " + std::to_string(type) +
                    " that cannot be applied");
      }
      const u64 symbol =
          type == kAbsolute64 ? symbols.at(ELF64_R_SYM(relocation.r_info)).st_value : 0;
      Write(image().bytes + relocation.r_offset, base + symbol + relocation.r_addend);
    }
  }
  return addresses;
}

Kernel* CodeObject::Find(const std::string& name) {
  const auto found = kernels_.find(name);
  return found != kernels_.end() ? &found->second : nullptr;
}

std::span<const u8> CodeObject::Code(u64 address) const {
  const u64 offset = address - image().address;
  for (const auto& [first, size] : executable_) {
    if (offset >= first && offset < first + size / 4 * 4 && offset % 4 == 0) {
      return {image().bytes + offset, first + size - offset};
    }
  }
  return {};
}

Kernel::Kernel(const CodeObject& object, const Metadata& facts, u64 descriptor_address)
    : object(object),
      name(facts[".name"].text),
      descriptor(Read<Descriptor>(object.image().At(descriptor_address))),
      entry(descriptor_address + descriptor.entry_offset),
      argument_bytes(facts[".kernarg_segment_size"].number),
      most_threads(facts[".max_flat_workgroup_size"].number) {
  if (entry % 256 != 0 || object.Code(entry).empty()) throw Fault(name + "'s entry is misplaced");
  budget.scalars = std::min<int>(RoundUp((Field(descriptor.resources1, 6, 4) + 1) * 8, 16), 102);
  budget.vectors = static_cast<int>(Field(descriptor.resources1, 0, 6) + 1) * 8;
  budget.first_accumulator = static_cast<int>(Field(descriptor.resources3, 0, 6) + 1) * 4;
  for (const Metadata& argument : facts[".args"].items) {
    arguments.push_back(
        {argument[".offset"].number, argument[".size"].number, argument[".value_kind"].text});
    argument_bytes = std::max(argument_bytes, arguments.back().offset + arguments.back().size);
  }
  for (const Metadata& side : facts[".reqd_workgroup_size"].items) {
    required_threads.push_back(side.number);
  }
}

Instruction& Kernel::At(u64 address) {
  if (const auto found = instructions_.find(address); found != instructions_.end()) {
    return found->second;
  }
  const auto code = object.Code(address);
  if (code.empty()) throw Fault("the wave left the code");
  Syntax syntax(object.chip, code, budget);
  syntax.Parse();
  for (const auto decode : {DecodeVector, DecodeControl, DecodeScalar, DecodeMemory, DecodeLds,
                            DecodeMatrix, DecodeCrossLane}) {
    Action action = decode(syntax);
    if (!action) continue;
    syntax.CheckConsumed();
    return instructions_[address] = {std::move(action), address, syntax.size,
                                     std::move(syntax.uses)};
  }
  throw Fault("unknown opcode " + syntax.name);
}

std::string Kernel::Describe(u64 address) const {
  const std::string where = "kernel " + name + " at " + Hex(address - object.image().address);
  const auto code = object.Code(address);
  return code.empty() ? where : where + " (" + Syntax(object.chip, code, budget).text + ")";
}

}  // namespace isa
