#include <new>

#include "base/error.h"
#include "cache/program.h"

namespace tenon {
namespace {

constexpr std::string_view kProgramMagic = "TENONPRG";
constexpr uint32_t kProgramVersion = 4;
// Steps and dictionaries are read and run by recursion, which must fit a thread's stack.
constexpr int kMaxNesting = 200;

enum class StepTag : uint8_t { kLaunch = 1, kCopy, kRepeat, kWhile, kBranch, kCustomCall };

class ProgramReader {
 public:
  explicit ProgramReader(Program& program) : program_(program), bytes_(program.encoded) {}

  void Read() {
    Require(bytes_.starts_with(kProgramMagic), "it does not start with Tenon's magic number");
    Take(kProgramMagic.size());
    if (const auto version = Number<uint32_t>(); version != kProgramVersion) {
      Fail(Code::kFailedPrecondition, "The program has format version ", version,
           ", but this Tenon reads version ", kProgramVersion, ".");
    }
    program_.name = String();
    program_.objects = List([&] { return Blob(); });
    program_.kernels = List([&] { return String(); });
    program_.slots = List([&] { return ReadSlot(); });
    program_.parameters = List([&] { return ReadParameter(); });
    program_.outputs = List([&] { return ReadOutput(); });
    program_.steps = ReadSteps(0);
    program_.setup_steps = Number<uint32_t>();
    Require(program_.setup_steps <= program_.steps.size(), "it has more setup steps than steps");
    ReadSpread();
    Require(position_ == bytes_.size(), "bytes follow its end");
  }

 private:
  struct SlotUse {
    bool read_only = false;
    bool parameter = false;
    bool output = false;
  };

  void Require(bool holds, std::string_view problem) const {
    if (holds) return;
    Fail(Code::kInvalidArgument, "Malformed Tenon program: ", problem, " (near byte ", position_,
         ").");
  }

  std::string_view Take(size_t size) {
    Require(size <= bytes_.size() - position_, "it is cut short");
    position_ += size;
    return bytes_.substr(position_ - size, size);
  }

  template <typename T>
  T Number() {
    T value{};
    Take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  bool Flag() {
    const auto value = Number<uint8_t>();
    Require(value <= 1, "a flag is neither 0 nor 1");
    return value == 1;
  }

  std::string_view String() { return Take(Number<uint32_t>()); }

  std::string_view Blob() {
    const auto size = Number<uint64_t>();
    Take(AlignUp(position_) - position_);
    return Take(size);
  }

  // Reserves nothing: every item takes bytes, so a false count runs out of them first.
  template <typename ReadItem>
  std::vector<std::invoke_result_t<ReadItem>> List(const ReadItem& read_item) {
    std::vector<std::invoke_result_t<ReadItem>> items;
    for (auto count = Number<uint32_t>(); count > 0; --count) items.push_back(read_item());
    return items;
  }

  ArrayType Type() {
    const ElementType& element = ElementType::Named(String());
    const std::vector<int64_t> dims = List([&] { return Number<int64_t>(); });
    Require(!element.is_token() || dims.empty(), "a token has dimensions");
    return {element, dims, List([&] { return Number<int64_t>(); })};
  }

  SlotIndex SlotOf(size_t bytes_needed) {
    const auto slot = Number<SlotIndex>();
    Require(slot < program_.slots.size(), "a slot index is out of range");
    Require(bytes_needed <= program_.slots[slot].size, "a slot is too small for its use");
    return slot;
  }

  void RequireWritable(SlotIndex slot) const {
    Require(!uses_[slot].read_only || program_.slots[slot].size == 0,
            "a constant, or a parameter that is not donated, is written or returned");
  }

  Slot ReadSlot() {
    Slot slot{.size = Number<uint64_t>(), .label = String(), .constant = {}};
    if (slot.size > kMaxBytes - total_bytes_) {
      Fail(Code::kResourceExhausted, "The program's buffers are too large for any memory.");
    }
    total_bytes_ += slot.size;
    const auto kind = Number<uint8_t>();
    Require(kind <= 2, "a slot is of an unknown kind");
    if (kind > 0) {
      slot.constant = Blob();
      Require(slot.constant->size() == slot.size, "a constant does not fill its slot");
    }
    if (kind == 2) {
      slot.packs = {Number<uint64_t>(), List([&] { return Number<SlotIndex>(); }), Flag()};
      for (const SlotIndex source : slot.packs->sources) {
        Require(source < uses_.size(), "a pack cache's source is not an earlier slot");
      }
      Require(slot.packs->bytes >= PackCache::kHeaderBytes, "a pack cache has no header");
    }
    uses_.push_back({.read_only = slot.constant.has_value()});
    return slot;
  }

  Parameter ReadParameter() {
    ArrayType type = Type();
    const SlotIndex slot = SlotOf(0);
    const bool donated = Flag();
    Require(program_.slots[slot].size == type.bytes(), "a parameter and its slot differ in size");
    Require(type.bytes() == 0 || !(uses_[slot].parameter || uses_[slot].read_only),
            "a parameter's slot has another owner");
    uses_[slot] = {.read_only = !donated, .parameter = true};
    return {std::move(type), slot, donated, String()};
  }

  Output ReadOutput() {
    auto type = std::make_shared<const ArrayType>(Type());
    const SlotIndex slot = SlotOf(type->bytes());
    RequireWritable(slot);
    Require(program_.slots[slot].size == 0 || !uses_[slot].output, "two outputs share a slot");
    uses_[slot].output = true;
    return {std::move(type), slot, String()};
  }

  void ReadSpread() {
    program_.replicas = Number<uint32_t>();
    program_.partitions = Number<uint32_t>();
    Require(program_.devices() > 0, "it is for no device");
    program_.parameter_shardings = List([&] { return String(); });
    program_.output_shardings = List([&] { return String(); });
    const size_t each = program_.partitions > 1 ? 1 : 0;
    Require(program_.parameter_shardings.size() == each * program_.parameters.size() &&
                program_.output_shardings.size() == each * program_.outputs.size(),
            "it has the wrong number of shardings");
  }

  Steps ReadSteps(int depth) {
    Require(depth <= kMaxNesting, "loops and branches nest more than 200 deep");
    return List([&] {
      const uint32_t number = program_.step_count++;
      Step step = ReadStep(depth + 1);
      step.number = number;
      return step;
    });
  }

  // The members of a braced list are evaluated in order, which is the order of the bytes.
  Step ReadStep(int depth) {
    switch (static_cast<StepTag>(Number<uint8_t>())) {
      case StepTag::kLaunch:
        return {ReadLaunch()};
      case StepTag::kCopy:
        return {ReadCopy()};
      case StepTag::kRepeat:
        return {Repeat{Number<uint64_t>(), ReadSteps(depth)}};
      case StepTag::kWhile:
        return {While{ReadSteps(depth), SlotOf(1), ReadSteps(depth)}};
      case StepTag::kBranch: {
        Branch branch{SlotOf(sizeof(int32_t)), List([&] { return ReadSteps(depth); })};
        Require(!branch.branches.empty(), "a branch step has no branches");
        return {std::move(branch)};
      }
      case StepTag::kCustomCall:
        return {ReadCustomCall()};
    }
    Require(false, "a step has an unknown tag");
    return {};
  }

  Launch ReadLaunch() {
    Launch launch;
    launch.kernel = Number<uint32_t>();
    Require(launch.kernel < program_.kernels.size(), "a kernel index is out of range");
    for (uint32_t& extent : launch.grid) extent = Number<uint32_t>();
    for (uint32_t& extent : launch.block) extent = Number<uint32_t>();
    launch.shared_bytes = Number<uint32_t>();
    launch.flops = Number<double>();
    launch.bytes_accessed = Number<double>();
    launch.cycles = Number<double>();
    Require(launch.cycles >= 0 && launch.cycles <= 0x1p63, "a launch's cycles are out of range");
    launch.arguments = List([&] { return SlotOf(0); });
    while (launch.writes.size() < launch.arguments.size()) launch.writes.push_back(Flag());
    launch.label = String();
    return launch;
  }

  Copy ReadCopy() {
    const Copy copy{SlotOf(0), SlotOf(0)};
    Require(program_.slots[copy.source].size == program_.slots[copy.target].size,
            "a copy joins slots of different sizes");
    RequireWritable(copy.target);
    return copy;
  }

  CustomCall ReadCustomCall() {
    const auto read_operand = [&] {
      ArrayType type = Type();
      const SlotIndex slot = SlotOf(type.bytes());
      return Operand{std::move(type), slot};
    };
    CustomCall call{custom_calls_++,    String(),          List(read_operand),
                    List(read_operand), ReadAttributes(0), String()};
    for (const Operand& result : call.results) RequireWritable(result.slot);
    return call;
  }

  std::vector<Attribute> ReadAttributes(int depth) {
    Require(depth <= kMaxNesting, "attributes nest more than 200 deep");
    std::vector<Attribute> entries = List([&] { return ReadAttribute(depth + 1); });
    for (size_t i = 1; i < entries.size(); ++i) {
      Require(entries[i - 1].name < entries[i].name, "attributes are not sorted by name");
    }
    return entries;
  }

  Attribute ReadAttribute(int depth) {
    using Kind = Attribute::Kind;
    Attribute attribute;
    attribute.name = String();
    attribute.kind = static_cast<Kind>(Number<uint8_t>());
    if (attribute.kind == Kind::kDictionary) {
      attribute.entries = ReadAttributes(depth);
    } else if (attribute.kind == Kind::kString) {
      attribute.data = String();
    } else {
      Require(attribute.kind == Kind::kArray || attribute.kind == Kind::kScalar,
              "an attribute has an unknown kind");
      attribute.element = &ElementType::Named(String());
      attribute.data = Blob();
      const size_t size = attribute.data.size();
      const size_t width = attribute.element->bytes();
      Require(width > 0 && (attribute.kind == Kind::kScalar ? size == width : size % width == 0),
              "an attribute's size does not suit its type");
    }
    return attribute;
  }

  Program& program_;
  std::string_view bytes_;
  size_t position_ = 0;
  size_t total_bytes_ = 0;
  uint32_t custom_calls_ = 0;
  std::vector<SlotUse> uses_;
};

}  // namespace

Program ReadProgram(std::string_view bytes) {
  constexpr std::align_val_t kAligned{kAlignment};
  auto* copy = static_cast<char*>(::operator new(AlignUp(bytes.size() + 1), kAligned));
  Program program;
  program.backing = {copy, [](char* memory) { ::operator delete(memory, kAligned); }};
  program.encoded = {copy, bytes.copy(copy, bytes.size())};
  ProgramReader(program).Read();
  return program;
}

}  // namespace tenon
