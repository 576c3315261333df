// oneDNN's objects, over the driver's own device, memory and command lists.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>

#include "onednn_api.h"
#include "onednn_descriptor.h"
#include "stream.h"

namespace tenon::oneapi::onednn {

template <typename T>
using Owned = std::unique_ptr<T, Status (*)(T*)>;

// It must outlive what is made on it, and the device must outlive it.
Owned<dnnl_engine> CreateEngine(const Device& device);

// The kernel that oneDNN chooses for a problem.
class Plan {
 public:
  // Throws UNIMPLEMENTED if there is none.
  Plan(dnnl_engine* engine, const Descriptor& descriptor);

  [[nodiscard]] size_t scratch_bytes() const;
  [[nodiscard]] std::string kernel_name() const;

 private:
  friend class Primitive;

  [[nodiscard]] Layout scratch_layout() const;

  dnnl_engine* engine_;
  std::array<Owned<dnnl_memory_desc>, 3> layouts_;
  Owned<dnnl_primitive_desc> chosen_;
};

// A plan that has been built. It has no state, so several streams may run it at once.
class Primitive {
 public:
  // Throws if it needs more scratch memory than the descriptor brings.
  Primitive(dnnl_engine* engine, const Descriptor& descriptor);

  // The arguments are the operands, the result, and scratch memory if the descriptor has any.
  void Append(const Stream& stream, std::span<void* const> arguments) const;

 private:
  Plan plan_;
  size_t argument_count_;
  Owned<dnnl_primitive> built_;
};

}  // namespace tenon::oneapi::onednn
