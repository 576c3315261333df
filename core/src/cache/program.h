// The compiler's output. `jax_tenon/executable/program.py` says what each part means, and
// `docs/executable-format.md` how it is stored.
#ifndef TENON_CACHE_PROGRAM_H_
#define TENON_CACHE_PROGRAM_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/array_type.h"

namespace tenon {

using SlotIndex = uint32_t;

struct PackCache {
  static constexpr size_t kHeaderBytes = 4096;

  size_t bytes = 0;
  std::vector<SlotIndex> sources;
  bool is_repeated = false;
};

struct Slot {
  size_t size = 0;
  std::string_view label;
  std::optional<std::string_view> constant;
  std::optional<PackCache> packs = std::nullopt;
};

struct Parameter {
  ArrayType type;
  SlotIndex slot = 0;
  bool donated = false;
  std::string_view memory_kind;
};

struct Output {
  std::shared_ptr<const ArrayType> type;  // shared with the buffers that each run makes
  SlotIndex slot = 0;
  std::string_view memory_kind;
};

struct Step;
using Steps = std::vector<Step>;

struct Launch {
  uint32_t kernel = 0;  // in `Program::kernels`
  std::vector<SlotIndex> arguments;
  std::vector<bool> writes;  // for each argument
  std::array<uint32_t, 3> grid{1, 1, 1};
  std::array<uint32_t, 3> block{1, 1, 1};
  uint32_t shared_bytes = 0;
  std::string_view label;
  double flops = 0;
  double bytes_accessed = 0;
  double cycles = 0;  // on one thread, or 0 if there is no estimate
};

struct Copy {
  SlotIndex source = 0;
  SlotIndex target = 0;
};

struct Repeat {
  uint64_t count = 0;
  Steps body;
};

struct While {
  Steps condition;
  SlotIndex predicate = 0;
  Steps body;
};

struct Branch {
  SlotIndex selector = 0;
  std::vector<Steps> branches;
};

struct Attribute {
  // The FFI's numbers.
  enum class Kind : uint8_t { kArray = 1, kDictionary = 2, kScalar = 3, kString = 4 };

  std::string_view name;
  Kind kind = Kind::kString;
  const ElementType* element = nullptr;  // of an array or a scalar
  std::string_view data;
  std::vector<Attribute> entries;  // of a dictionary, sorted by name
};

struct Operand {
  ArrayType type;
  SlotIndex slot = 0;
};

struct CustomCall {
  uint32_t index = 0;  // counts the program's custom calls, in order
  std::string_view target;
  std::vector<Operand> operands;
  std::vector<Operand> results;
  std::vector<Attribute> attributes;  // sorted by name
  std::string_view label;

  bool is_collective() const { return target == "tenon.collective"; }
  // Empty if there is none.
  std::string_view AttributeData(std::string_view name) const {
    const auto found = std::ranges::find(attributes, name, &Attribute::name);
    return found != attributes.end() ? found->data : std::string_view();
  }
};

struct Step {
  std::variant<Launch, Copy, Repeat, While, Branch, CustomCall> what;
  uint32_t number = 0;  // counts the steps as written, a loop or branch before those inside it
};

struct Program {
  // The encoded bytes, aligned like device memory. Every view in the program points into them.
  std::shared_ptr<const void> backing;
  std::string_view encoded;

  std::string_view name;
  std::vector<std::string_view> objects;
  std::vector<std::string_view> kernels;
  std::vector<Slot> slots;
  std::vector<Parameter> parameters;
  std::vector<Output> outputs;
  Steps steps;
  uint32_t step_count = 0;  // at any depth
  // This many of the first steps compute constants, so they run once.
  uint32_t setup_steps = 0;

  // Each device runs the same steps on its own part of every array.
  uint32_t replicas = 1;
  uint32_t partitions = 1;
  // Serialised OpShardings, one for each if there are several partitions, and otherwise none.
  std::vector<std::string_view> parameter_shardings;
  std::vector<std::string_view> output_shardings;

  std::span<const Step> setup() const { return std::span(steps).first(setup_steps); }
  std::span<const Step> main() const { return std::span(steps).subspan(setup_steps); }
  size_t devices() const { return size_t{replicas} * partitions; }
};

// Decodes and validates. Whatever the bytes, it gives a well-formed program or throws.
Program ReadProgram(std::string_view bytes);

// Joins lambdas into one visitor.
template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

// Calls `visit` on each list of steps directly inside a loop or a branch.
template <typename Visit>
void ForEachBody(const Step& step, const Visit& visit) {
  if (const auto* repeat = std::get_if<Repeat>(&step.what)) {
    visit(repeat->body);
  } else if (const auto* loop = std::get_if<While>(&step.what)) {
    visit(loop->condition);
    visit(loop->body);
  } else if (const auto* branch = std::get_if<Branch>(&step.what)) {
    for (const Steps& arm : branch->branches) visit(arm);
  }
}

// Calls `visit` on each step, at any depth, in the order written.
template <typename Visit>
void ForEachStep(const Steps& steps, const Visit& visit) {
  for (const Step& step : steps) {
    visit(step);
    ForEachBody(step, [&](const Steps& body) { ForEachStep(body, visit); });
  }
}

template <typename Kind, typename Visit>
void ForEach(const Steps& steps, const Visit& visit) {
  ForEachStep(steps, [&](const Step& step) {
    if (const auto* found = std::get_if<Kind>(&step.what)) visit(*found);
  });
}

}  // namespace tenon

#endif  // TENON_CACHE_PROGRAM_H_
