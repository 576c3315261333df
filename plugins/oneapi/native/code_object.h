// What each kind of object in a module implements.
#pragma once

#include <string>
#include <string_view>

#include "stream.h"
#include "tenon/driver.h"

namespace tenon::oneapi {

class Kernel {
 public:
  virtual ~Kernel() = default;

  // Appends the work to the stream. Several threads may call it at once, each with its own stream.
  virtual void Launch(Stream& stream, const TenonLaunch& launch) = 0;
  [[nodiscard]] virtual uint64_t spill_bytes() const { return 0; }
};

class CodeObject {
 public:
  virtual ~CodeObject() = default;

  // Null if the object has no such kernel. A kernel lives as long as its object.
  virtual Kernel* Find(std::string_view name) = 0;
  // Bytes that load as this object with no compiling. Empty if its own bytes are as good.
  [[nodiscard]] virtual std::string Export() const { return {}; }
};

}  // namespace tenon::oneapi
