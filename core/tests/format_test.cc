#include <doctest/doctest.h>
#include <random>

#include "cache/executable_cache.h"
#include "fails_with.h"
#include "pjrt/messages.h"
#include "programs.h"

namespace tenon::testing {
namespace {

Bytes EveryKindOfStep() {
  ProgramWriter writer;
  const size_t x = writer.Parameter(2, /*donated=*/true);
  const size_t c = writer.Constant({1, 2});
  const size_t t = writer.Temporary(2);
  writer.Return(x);
  return writer.Write({CopyStep(c, t), RepeatStep(3, {Add(2, x, t, x)}),
                       WhileStep(Less(x, c, t), t, {BranchStep(x, Add(2, x, c, x), FailStep())}),
                       CallStep("target", 2, x, writer.Output(2))});
}

TEST_CASE("a program is read and measured") {
  const Executable executable("key", EveryKindOfStep());
  const MemoryUse use = MeasureMemory(executable);
  CHECK(use.arguments == 8);
  CHECK(use.outputs == 16);
  CHECK(use.aliased == 8);
  CHECK(use.arena == 64);
  CHECK(EstimateCost(executable.program).flops == (3 * 2) + 1 + 2);
  CHECK(Describe(executable).find("copy constant1 to arena[0:8]") != std::string::npos);
  CHECK(reinterpret_cast<uintptr_t>(executable.program.slots[1].constant->data()) % 64 == 0);
}

TEST_CASE("every prefix is refused") {
  const Bytes bytes = EveryKindOfStep();
  for (size_t size = 0; size < bytes.size(); ++size) {
    CHECK_FAILS(kInvalidArgument, "Malformed", ReadProgram(bytes.substr(0, size)));
  }
  CHECK_FAILS(kInvalidArgument, "follow its end", ReadProgram(bytes + "x"));
}

TEST_CASE("damage is refused or leaves a well formed program") {
  std::mt19937 random(2);
  int refused = 0;
  constexpr int kRounds = 5000;
  for (int round = 0; round < kRounds; ++round) {
    Bytes bytes = EveryKindOfStep();
    for (int i = 0; i <= round % 3; ++i) {
      bytes[random() % bytes.size()] = static_cast<char>(random() % (round % 2 == 0 ? 8 : 256));
    }
    try {
      const Executable executable("key", bytes);
      CHECK(executable.plan.places.size() == executable.program.slots.size());
      CHECK(!pjrt::EncodeHloView(executable).empty());
    } catch (const Error&) {
      ++refused;
    }
  }
  CHECK(refused > kRounds / 2);
  CHECK(refused < kRounds);
}

TEST_CASE("each rule is named") {
  ProgramWriter writer;
  const size_t x = writer.Parameter(2);
  const size_t c = writer.Constant({1, 2});
  const size_t t = writer.Temporary(2);
  const size_t empty = writer.Temporary(0);
  const auto read = [&](const Bytes& step) { ReadProgram(writer.Write({step})); };
  CHECK_FAILS(kInvalidArgument, "out of range", read(CopyStep(t, 9)));
  CHECK_FAILS(kInvalidArgument, "kernel index", read(LaunchStep(3, 1, {})));
  CHECK_FAILS(kInvalidArgument, "different sizes", read(CopyStep(empty, t)));
  CHECK_FAILS(kInvalidArgument, "is written", read(CopyStep(t, x)));
  CHECK_FAILS(kInvalidArgument, "is written", read(CallStep("f", 2, t, c)));
  CHECK_FAILS(kInvalidArgument, "too small", read(CallStep("f", 3, t, t)));
  CHECK_FAILS(kInvalidArgument, "too small", read(WhileStep(FailStep(), empty, {})));
  CHECK_FAILS(kInvalidArgument, "no branches", read("\5" + U32(t) + List({})));

  Bytes deep = FailStep();
  for (int i = 0; i < 200; ++i) deep = RepeatStep(1, {deep});
  read(deep);
  CHECK_FAILS(kInvalidArgument, "200 deep", read(RepeatStep(1, {deep})));

  Bytes future = writer.Write({});
  future[8] = 99;
  CHECK_FAILS(kFailedPrecondition, "version 99", ReadProgram(future));
  writer.Return(writer.Return(t));
  CHECK_FAILS(kInvalidArgument, "two outputs", read(FailStep()));
}

TEST_CASE("the cache drops what was used longest ago") {
  const auto make = [](const char* key) { return std::make_shared<Executable>(key, Quadruple(1)); };
  ExecutableCache cache(2 * ExecutableCache::Weight(*make("a")));
  cache.Insert(make("a"));
  cache.Insert(make("b"));
  CHECK(cache.Find("a") != nullptr);
  cache.Insert(make("c"));
  CHECK(cache.Find("a") != nullptr);
  CHECK(cache.Find("b") == nullptr);
  CHECK(cache.Find("c") != nullptr);

  ProgramWriter large;
  large.Constant(Integers(10'000));
  cache.Insert(std::make_shared<Executable>("large", large.Write({})));
  CHECK(cache.Find("large") == nullptr);
  CHECK(cache.Find("a") != nullptr);
}

}  // namespace
}  // namespace tenon::testing
