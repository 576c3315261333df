#include "onednn.h"

#include <vector>

#include "tenon/guard.h"

namespace tenon::oneapi::onednn {
namespace {

constexpr size_t kTensors = 3;

void Check(Status status, const char* action) {
  if (status == Status::kSuccess) return;
  const TenonStatus code = status == Status::kOutOfMemory     ? TENON_RESOURCE_EXHAUSTED
                           : status == Status::kUnimplemented ? TENON_UNIMPLEMENTED
                                                              : TENON_INTERNAL;
  throw driver::Error(
      code, std::string("oneDNN could not ") + action + ": " + GetApi().status2str(status));
}

template <typename T, typename... Parameters, typename... Arguments>
Owned<T> Create(const char* action, Status (*create)(T**, Parameters...), Status (*destroy)(T*),
                Arguments... arguments) {
  T* made = nullptr;
  Check(create(&made, arguments...), action);
  return {made, destroy};
}

Owned<dnnl_memory_desc> CreateLayout(const Tensor& tensor) {
  const Api& api = GetApi();
  return Create("describe an array", api.memory_desc_create_with_strides, api.memory_desc_destroy,
                static_cast<int>(tensor.extents.size()), tensor.extents.data(), tensor.type,
                tensor.strides.data());
}

Owned<dnnl_primitive_attr> CreateAttributes() {
  const Api& api = GetApi();
  const char* action = "set attributes";
  auto attributes = Create(action, api.primitive_attr_create, api.primitive_attr_destroy);
  // Otherwise ONEDNN_DEFAULT_FPMATH_MODE could round float32 to fewer bits.
  Check(api.primitive_attr_set_fpmath_mode(attributes.get(), MathMode::kStrict), action);
  Check(api.primitive_attr_set_deterministic(attributes.get(), 1), action);
  Check(api.primitive_attr_set_scratchpad_mode(attributes.get(), ScratchpadMode::kUser), action);
  return attributes;
}

Owned<dnnl_primitive_desc> Choose(dnnl_engine* engine, const Descriptor& wanted, Layout source,
                                  Layout weights, Layout destination) {
  const Api& api = GetApi();
  const auto attributes = CreateAttributes();
  Layout no_bias = nullptr;
  if (wanted.kind == Descriptor::Kind::kProduct) {
    return Create("plan the product", api.matmul_primitive_desc_create, api.primitive_desc_destroy,
                  engine, source, weights, no_bias, destination, attributes.get());
  }
  return Create("plan the convolution", api.convolution_forward_primitive_desc_create,
                api.primitive_desc_destroy, engine, Propagation::kForwardInference,
                Algorithm::kConvolutionDirect, source, weights, no_bias, destination,
                wanted.strides.data(), wanted.gaps.data(), wanted.padding_before.data(),
                wanted.padding_after.data(), attributes.get());
}

}  // namespace

Owned<dnnl_engine> CreateEngine(const Device& device) {
  return Create("open the device", GetApi().ze_interop_engine_create, GetApi().engine_destroy,
                device.gpu().driver, device.handle(), device.context());
}

Plan::Plan(dnnl_engine* engine, const Descriptor& descriptor)
    : engine_(engine),
      layouts_{CreateLayout(descriptor.tensors[0]), CreateLayout(descriptor.tensors[1]),
               CreateLayout(descriptor.tensors[2])},
      chosen_(Choose(engine, descriptor, layouts_[0].get(), layouts_[1].get(), layouts_[2].get())) {
}

Layout Plan::scratch_layout() const {
  return GetApi().primitive_desc_query_md(chosen_.get(), Query::kScratchpad, 0);
}

size_t Plan::scratch_bytes() const { return GetApi().memory_desc_get_size(scratch_layout()); }

std::string Plan::kernel_name() const {
  const char* name = nullptr;
  Check(GetApi().primitive_desc_query(chosen_.get(), Query::kImplementationName, 0,
                                      static_cast<void*>(&name)),
        "name its kernel");
  return name;
}

Primitive::Primitive(dnnl_engine* engine, const Descriptor& descriptor)
    : plan_(engine, descriptor),
      argument_count_(descriptor.scratch_bytes == 0 ? kTensors : kTensors + 1),
      built_(Create("build its kernel", GetApi().primitive_create, GetApi().primitive_destroy,
                    plan_.chosen_.get())) {
  if (plan_.scratch_bytes() > descriptor.scratch_bytes) {
    driver::Reject(
        GetApi().description +
        " needs more scratch memory than when this program was compiled. Compile it again, "
        "after `tenon cache clear`.");
  }
}

void Primitive::Append(const Stream& stream, std::span<void* const> arguments) const {
  if (arguments.size() != argument_count_) {
    driver::Reject("A oneDNN kernel takes " + std::to_string(argument_count_) + " arguments, not " +
                   std::to_string(arguments.size()) + ".");
  }
  const Api& api = GetApi();
  // These objects only wrap the driver's handles, so they may end before the work does.
  const auto queue = Create("use the command list", api.ze_interop_stream_create,
                            api.stream_destroy, plan_.engine_, stream.list(), /*profiling=*/0);
  std::vector<Owned<dnnl_memory>> memories;
  std::vector<Argument> bound;
  const auto bind = [&](int role, Layout layout, void* pointer) {
    memories.push_back(Create("use device memory", api.ze_interop_memory_create, api.memory_destroy,
                              layout, plan_.engine_, 1, &pointer));
    bound.push_back({role, memories.back().get()});
  };
  bind(kSource, plan_.layouts_[0].get(), arguments[0]);
  bind(kWeights, plan_.layouts_[1].get(), arguments[1]);
  bind(kDestination, plan_.layouts_[2].get(), arguments[2]);
  if (plan_.scratch_bytes() > 0) bind(kScratchpad, plan_.scratch_layout(), arguments[kTensors]);
  Check(api.ze_interop_primitive_execute(built_.get(), queue.get(), static_cast<int>(bound.size()),
                                         bound.data(), 0, nullptr, nullptr),
        "run its kernel");
}

}  // namespace tenon::oneapi::onednn
