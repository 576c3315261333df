// Writes programs over int32 vectors for the fake driver, following docs/executable-format.md.
#ifndef TENON_TESTS_PROGRAMS_H_
#define TENON_TESTS_PROGRAMS_H_

#include <atomic>
#include <map>
#include <string>
#include <vector>

#include "base/error.h"
#include "runtime/host.h"

namespace tenon::testing {

using Bytes = std::string;
using Integers = std::vector<int32_t>;

template <typename T>
Bytes Raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}
inline Bytes U32(size_t value) { return Raw(static_cast<uint32_t>(value)); }
inline Bytes Text(const Bytes& text) { return U32(text.size()) + text; }

inline Bytes List(const std::vector<Bytes>& items) {
  Bytes bytes = U32(items.size());
  for (const Bytes& item : items) bytes += item;
  return bytes;
}

inline Bytes Vector(size_t count, size_t slot) {
  return Text("int32") + U32(1) + Raw(count) + U32(0) + U32(slot);
}

// It writes its last argument.
inline Bytes LaunchStep(size_t kernel, size_t count, const std::vector<size_t>& slots,
                        double cycles = 0) {
  Bytes bytes = "\1" + U32(kernel) + U32(count);
  for (int i = 0; i < 5; ++i) bytes += U32(1);
  bytes += U32(0) + Raw(static_cast<double>(count)) + Raw(0.0) + Raw(cycles) + U32(slots.size());
  for (const size_t slot : slots) bytes += U32(slot);
  for (size_t i = 0; i < slots.size(); ++i) bytes += Raw(i + 1 == slots.size());
  return bytes + Text("label");
}
inline Bytes Add(size_t count, size_t a, size_t b, size_t sum) {
  return LaunchStep(0, count, {a, b, sum});
}
inline Bytes Less(size_t a, size_t b, size_t byte) { return LaunchStep(1, 1, {a, b, byte}); }
inline Bytes FailStep() { return LaunchStep(2, 1, {}); }
inline Bytes CopyStep(size_t from, size_t to) { return "\2" + U32(from) + U32(to); }
inline Bytes RepeatStep(uint64_t count, const std::vector<Bytes>& body) {
  return "\3" + Raw(count) + List(body);
}
inline Bytes WhileStep(const Bytes& condition, size_t predicate, const std::vector<Bytes>& body) {
  return "\4" + List({condition}) + U32(predicate) + List(body);
}
inline Bytes BranchStep(size_t selector, const Bytes& first, const Bytes& second) {
  return "\5" + U32(selector) + List({List({first}), List({second})});
}
inline Bytes CallStep(const Bytes& target, size_t count, size_t operand, size_t result) {
  return "\6" + Text(target) + List({Vector(count, operand)}) + List({Vector(count, result)}) +
         List({Text("a") + "\2" + List({Text("b") + "\4" + Text("c")})}) + Text("");
}

class ProgramWriter {
 public:
  size_t Temporary(size_t count) {
    slots_.push_back({count, {}});
    return slots_.size() - 1;
  }
  size_t Constant(const Integers& values) {
    slots_.push_back({values.size(), values});
    return slots_.size() - 1;
  }
  size_t Parameter(size_t count, bool donated = false) {
    parameters_.push_back(Vector(count, Temporary(count)) + Raw(donated) + Text(""));
    return slots_.size() - 1;
  }
  size_t Return(size_t slot) {
    outputs_.push_back(Vector(slots_[slot].count, slot) + Text(""));
    return slot;
  }
  size_t Output(size_t count) { return Return(Temporary(count)); }

  Bytes Write(const std::vector<Bytes>& steps, size_t replicas = 1, size_t setup = 0) const {
    Bytes bytes = "TENONPRG" + U32(4) + Text("test") + List({}) +
                  List({Text("add"), Text("less"), Text("fail")}) + U32(slots_.size());
    for (const auto& [count, values] : slots_) {
      bytes += Raw(4 * count) + Text("") + Raw(!values.empty());
      if (values.empty()) continue;
      bytes += Raw(4 * count);
      bytes.resize((bytes.size() + 63) / 64 * 64);
      for (const int32_t value : values) bytes += Raw(value);
    }
    return bytes + List(parameters_) + List(outputs_) + List(steps) + U32(setup) + U32(replicas) +
           U32(1) + List({}) + List({});
  }

 private:
  struct SlotEntry {
    size_t count;
    Integers values;
  };
  std::vector<SlotEntry> slots_;
  std::vector<Bytes> parameters_;
  std::vector<Bytes> outputs_;
};

// Returns four times its argument, through the arena.
inline Bytes Quadruple(size_t count) {
  ProgramWriter writer;
  const size_t x = writer.Parameter(count);
  const size_t twice = writer.Temporary(count);
  return writer.Write({Add(count, x, x, twice), Add(count, twice, twice, writer.Output(count))});
}

// Its "StableHLO" is the encoded program itself.
class EchoHost : public Host {
 public:
  std::string CompilerVersion(std::string_view) override { return version; }
  Compiled Compile(const CompileRequest& request) override {
    ++compiles;
    return {std::string(request.source)};
  }
  int InterruptsToStop() override { return 1; }
  ffi::Handler FindHandler(std::string_view name) override {
    const auto found = handlers.find(std::string(name));
    if (found == handlers.end()) Fail(Code::kNotFound, "No handler ", name);
    return found->second;
  }

  std::string version = "1";
  std::atomic<int> compiles = 0;
  std::map<std::string, ffi::Handler> handlers;
};

}  // namespace tenon::testing

#endif  // TENON_TESTS_PROGRAMS_H_
