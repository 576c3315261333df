#include "cache/executable.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <functional>
#include <utility>

#include "base/error.h"

namespace tenon {
namespace {

void AddCost(const Program& program, std::span<const Step> steps, double times, Cost& total) {
  const auto touch = [&](SlotIndex slot) {
    total.bytes_accessed += times * static_cast<double>(program.slots[slot].size);
  };
  const Overloaded add{
      [&](const Launch& launch) {
        total.flops += times * launch.flops;
        total.bytes_accessed += times * launch.bytes_accessed;
      },
      [&](const Copy& copy) {
        touch(copy.source);
        touch(copy.target);
      },
      [&](const Repeat& loop) {
        AddCost(program, loop.body, times * static_cast<double>(loop.count), total);
      },
      [&](const While& loop) {
        AddCost(program, loop.condition, times, total);
        AddCost(program, loop.body, times, total);
      },
      [&](const Branch& branch) {
        const Cost before = total;
        for (const Steps& arm : branch.branches) {
          Cost after = before;
          AddCost(program, arm, times, after);
          total = {std::max(total.flops, after.flops),
                   std::max(total.bytes_accessed, after.bytes_accessed)};
        }
      },
      [&](const CustomCall& call) {
        for (const Operand& operand : call.operands) touch(operand.slot);
        for (const Operand& result : call.results) touch(result.slot);
      },
  };
  for (const Step& step : steps) std::visit(add, step.what);
}

class Describer {
 public:
  explicit Describer(const Executable& executable)
      : program_(executable.program), plan_(executable.plan) {}

  std::string Run() && {
    Append(text_, "{\n    arena of ", plan_.arena_bytes, " bytes, with at most ",
           plan_.peak_live_bytes, " live\n    steps ");
    WriteSteps(program_.steps, 2);
    return std::move(text_) + "\n  }";
  }

 private:
  // Names come from the user's program, so only plain ASCII gets through.
  void WriteQuoted(std::string_view name) {
    text_ += '"';
    for (const char c : name) text_ += c < ' ' || c > '~' || c == '"' || c == '\\' ? '?' : c;
    text_ += '"';
  }

  void WriteLabel(std::string_view label) {
    if (label.empty()) return;
    text_ += " for ";
    WriteQuoted(label);
  }

  void WriteSlot(SlotIndex slot) {
    const Place& place = plan_.places[slot];
    switch (place.kind) {
      case Place::Kind::kArena:
        return Append(text_, "arena[", place.offset, ":", place.offset + program_.slots[slot].size,
                      "]");
      case Place::Kind::kSetup:
        return Append(text_, "setup", slot);
      case Place::Kind::kConstant:
      case Place::Kind::kKept:
        return Append(text_, "constant", slot);
      case Place::Kind::kParameter:
        return Append(text_, "parameter", place.index);
      case Place::Kind::kOutput:
        return Append(text_, "output", place.index);
    }
  }

  template <typename Items, typename SlotOf = std::identity>
  void WriteSlots(const Items& items, SlotOf slot_of = {}) {
    text_ += '(';
    for (const char* separator = ""; const auto& item : items) {
      text_ += std::exchange(separator, ", ");
      WriteSlot(std::invoke(slot_of, item));
    }
    text_ += ')';
  }

  void WriteSteps(const Steps& steps, size_t depth) {
    text_ += "{\n";
    for (const Step& step : steps) {
      text_.append(2 * (depth + 1), ' ');
      std::visit([&](const auto& what) { Write(what, depth + 1); }, step.what);
      text_ += '\n';
    }
    text_.append(2 * depth, ' ') += '}';
  }

  void Write(const Launch& launch, size_t /*depth*/) {
    text_ += "launch ";
    WriteQuoted(program_.kernels[launch.kernel]);
    WriteSlots(launch.arguments);
    Append(text_, " grid[", launch.grid[0], ",", launch.grid[1], ",", launch.grid[2], "]");
    WriteLabel(launch.label);
  }

  void Write(const Copy& copy, size_t /*depth*/) {
    text_ += "copy ";
    WriteSlot(copy.source);
    text_ += " to ";
    WriteSlot(copy.target);
  }

  void Write(const Repeat& loop, size_t depth) {
    Append(text_, "repeat ", loop.count, " ");
    WriteSteps(loop.body, depth);
  }

  void Write(const While& loop, size_t depth) {
    text_ += "while ";
    WriteSteps(loop.condition, depth);
    text_ += " sets ";
    WriteSlot(loop.predicate);
    text_ += ' ';
    WriteSteps(loop.body, depth);
  }

  void Write(const Branch& branch, size_t depth) {
    text_ += "branch on ";
    WriteSlot(branch.selector);
    for (const Steps& arm : branch.branches) {
      text_ += ' ';
      WriteSteps(arm, depth);
    }
  }

  void Write(const CustomCall& call, size_t /*depth*/) {
    if (call.is_collective()) {
      // Under the names that people look for in HLO.
      const std::string_view part_of = call.AttributeData("part_of");
      for (const char c : part_of.empty() ? call.AttributeData("kind") : part_of) {
        text_ += c >= 'a' && c <= 'z' ? c : '-';
      }
    } else {
      text_ += "call ";
      WriteQuoted(call.target);
    }
    WriteSlots(call.operands, &Operand::slot);
    text_ += " -> ";
    WriteSlots(call.results, &Operand::slot);
    WriteLabel(call.label);
  }

  const Program& program_;
  const Plan& plan_;
  std::string text_;
};

std::string FormatBytes(size_t bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  if (bytes < 1024) return Concat(bytes, " bytes");
  const size_t power = (std::bit_width(bytes) - 1) / 10;
  const double amount = static_cast<double>(bytes) / static_cast<double>(size_t{1} << (10 * power));
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.1f %s", amount, kUnits[power - 1]);
  return text.data();
}

// For each slot, the label of the first step that names it, which is the one that writes it.
std::vector<std::string_view> FirstUsers(const Program& program) {
  std::vector<std::string_view> users(program.slots.size());
  const auto name = [&](SlotIndex slot, std::string_view label) {
    if (users[slot].empty()) users[slot] = label;
  };
  ForEachStep(program.steps, [&](const Step& step) {
    if (const auto* launch = std::get_if<Launch>(&step.what)) {
      for (const SlotIndex slot : launch->arguments) name(slot, launch->label);
    } else if (const auto* call = std::get_if<CustomCall>(&step.what)) {
      for (const Operand& result : call->results) name(result.slot, call->label);
    }
  });
  return users;
}

}  // namespace

Executable::Executable(std::string cache_key, std::string_view encoded_program, Recipe made_from)
    : key(std::move(cache_key)),
      recipe(std::move(made_from)),
      program(ReadProgram(encoded_program)),
      plan(MakePlan(program)) {}

MemoryUse MeasureMemory(const Executable& executable) {
  const Program& program = executable.program;
  MemoryUse use{.code = executable.plan.kept_bytes, .arena = executable.plan.arena_bytes};
  for (const std::string_view object : program.objects) use.code += object.size();
  for (const Slot& slot : program.slots) use.code += slot.constant ? slot.size : 0;
  for (const Parameter& parameter : program.parameters) use.arguments += parameter.type.bytes();
  for (const Output& output : program.outputs) {
    const size_t size = program.slots[output.slot].size;
    use.outputs += size;
    if (executable.plan.places[output.slot].kind == Place::Kind::kParameter) use.aliased += size;
  }
  return use;
}

Cost EstimateCost(const Program& program) {
  Cost total;
  AddCost(program, program.main(), 1, total);
  return total;
}

std::string DescribeMemoryNeeds(const Executable& executable) {
  constexpr size_t kListed = 5;
  const Program& program = executable.program;
  const std::vector<Place>& places = executable.plan.places;
  const MemoryUse use = MeasureMemory(executable);
  std::string text =
      Concat(program.name, " needs ", FormatBytes(use.arena), " for temporaries and ",
             FormatBytes(use.outputs - use.aliased), " for results, besides ",
             FormatBytes(use.arguments), " of arguments. Its largest buffers are:");
  std::vector<SlotIndex> slots;
  for (SlotIndex i = 0; i < places.size(); ++i) {
    if (places[i].is_temporary || places[i].kind == Place::Kind::kOutput) slots.push_back(i);
  }
  std::ranges::sort(slots, {}, [&](SlotIndex i) { return std::pair(~program.slots[i].size, i); });
  slots.resize(std::min(slots.size(), kListed));
  const std::vector<std::string_view> users = FirstUsers(program);
  for (const SlotIndex i : slots) {
    Append(text, "\n  ", FormatBytes(program.slots[i].size), ": ", program.slots[i].label);
    if (!places[i].is_temporary) {
      Append(text, ", ", program.outputs[places[i].index].type->ToString());
    }
    if (!users[i].empty()) Append(text, ", from ", users[i]);
  }
  return text;
}

std::string Describe(const Executable& executable) { return Describer(executable).Run(); }

}  // namespace tenon
