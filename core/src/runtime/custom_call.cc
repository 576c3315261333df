#include "runtime/custom_call.h"

#include <algorithm>
#include <array>
#include <deque>
#include <memory_resource>
#include <utility>

#include "base/error.h"
#include "runtime/event.h"
#include "runtime/staging.h"

namespace tenon {
namespace {

// Both work in place. The first element goes in the lowest bits.
void PackElements(std::span<std::byte> bytes, size_t bits) {
  const auto mask = static_cast<std::byte>((1U << bits) - 1);
  for (size_t i = 0; i < bytes.size(); ++i) {
    const std::byte element = std::exchange(bytes[i], std::byte{0}) & mask;
    bytes[i * bits / 8] |= element << (i * bits % 8);
  }
}

void UnpackElements(std::span<std::byte> bytes, size_t bits) {
  const auto mask = static_cast<std::byte>((1U << bits) - 1);
  for (size_t i = bytes.size(); i-- > 0;) bytes[i] = (bytes[i * bits / 8] >> (i * bits % 8)) & mask;
}

}  // namespace

// The FFI's view of attributes is all pointers. Deques keep their targets in place.
class BoundCall::Dictionary {
 public:
  explicit Dictionary(const std::vector<Attribute>& entries) {
    for (const Attribute& entry : entries) {
      kinds_.push_back(static_cast<int32_t>(entry.kind));
      names_.push_back(Keep(entry.name));
      values_.push_back(Value(entry));
    }
    view_ = {{sizeof view_}, std::ssize(entries), kinds_.data(), names_.data(), values_.data()};
  }

  const ffi::Attributes& view() const { return view_; }

 private:
  const ffi::Span* Keep(std::string_view text) {
    // A copy, because handlers may count on the terminating zero that XLA's strings have.
    const std::string& copy = strings_.emplace_back(text);
    return &spans_.emplace_back(ffi::Span{copy.data(), copy.size()});
  }

  const void* Value(const Attribute& entry) {
    const auto data = std::as_bytes(std::span(entry.data));
    switch (entry.kind) {
      case Attribute::Kind::kArray:
        return &arrays_.emplace_back(
            ffi::Array{entry.element->xla_code, data.size() / entry.element->bytes(), data.data()});
      case Attribute::Kind::kScalar:
        return &scalars_.emplace_back(ffi::Scalar{entry.element->xla_code, data.data()});
      case Attribute::Kind::kDictionary:
        return &children_.emplace_back(std::make_unique<Dictionary>(entry.entries))->view();
      case Attribute::Kind::kString:
        break;
    }
    return Keep(entry.data);
  }

  ffi::Attributes view_{};
  std::vector<int32_t> kinds_;
  std::vector<const ffi::Span*> names_;
  std::vector<const void*> values_;
  std::deque<std::string> strings_;
  std::deque<ffi::Span> spans_;
  std::deque<ffi::Array> arrays_;
  std::deque<ffi::Scalar> scalars_;
  std::vector<std::unique_ptr<Dictionary>> children_;
};

BoundCall::BoundCall(const CustomCall& call, ffi::Handler handler, int device_ordinal)
    : call_(call),
      handler_(handler),
      attributes_(std::make_unique<Dictionary>(call.attributes)),
      kinds_(call.operands.size() + call.results.size(), ffi::kBufferKind) {
  for (size_t i = 0; i < kinds_.size(); ++i) {
    const ArrayType& type = TypeOf(i);
    buffers_.push_back({{sizeof(ffi::Buffer)},
                        type.element().xla_code,
                        nullptr,
                        std::ssize(type.dims()),
                        type.dims().data()});
    any_packed_ = any_packed_ || IsPacked(i);
  }
  if (handler.instantiate != nullptr) {
    ffi::Context context;
    context.stage = ffi::Stage::kInstantiate;
    context.device_ordinal = device_ordinal;
    Invoke(handler.instantiate, std::vector<void*>(buffers_.size()), context);
  }
}

BoundCall::~BoundCall() = default;

const ArrayType& BoundCall::TypeOf(size_t buffer) const { return BufferType(call_, buffer); }

bool BoundCall::IsPacked(size_t buffer) const {
  return handler_.packs_sub_byte && TypeOf(buffer).element().is_sub_byte();
}

void BoundCall::Run(const DriverDevice& device, Stream& stream, std::span<void* const> addresses,
                    ffi::Context context) const {
  if (!device.has_host_memory() || any_packed_) {
    RunOnCopies(stream, addresses, context);
    return;
  }
  stream.Synchronize();
  Invoke(handler_.execute, addresses, context);
}

void BoundCall::RunOnCopies(Stream& stream, std::span<void* const> addresses,
                            ffi::Context context) const {
  WithHostCopies(call_, stream, addresses, [&](std::span<void* const> copies) {
    const auto bytes = [&](size_t i) {
      return std::span(static_cast<std::byte*>(copies[i]), TypeOf(i).bytes());
    };
    const auto bits = [&](size_t i) { return static_cast<size_t>(TypeOf(i).element().bits); };
    for (size_t i = 0; i < call_.operands.size(); ++i) {
      const bool is_first = &*std::ranges::find(copies, copies[i]) == &copies[i];
      if (IsPacked(i) && is_first) PackElements(bytes(i), bits(i));
    }
    Invoke(handler_.execute, copies, context);
    for (size_t i = call_.operands.size(); i < copies.size(); ++i) {
      if (IsPacked(i)) UnpackElements(bytes(i), bits(i));
    }
  });
}

void BoundCall::Invoke(ffi::HandlerFunction function, std::span<void* const> addresses,
                       ffi::Context context) const {
  context.calls_host = handler_.calls_host;
  // Threads share this object, so each call has its own descriptors.
  std::array<std::byte, 1024> stack;
  std::pmr::monotonic_buffer_resource scratch(stack.data(), stack.size());
  std::pmr::vector<ffi::Buffer> buffers(buffers_.begin(), buffers_.end(), &scratch);
  std::pmr::vector<ffi::Buffer*> items(buffers.size(), &scratch);
  for (size_t i = 0; i < buffers.size(); ++i) {
    buffers[i].data = addresses[i];
    items[i] = &buffers[i];
  }

  context.state = &state_;
  const int64_t operands = std::ssize(call_.operands);
  constexpr ffi::Header kListHeader{sizeof(ffi::Buffers)};
  ffi::CallFrame frame{
      .header = {offsetof(ffi::CallFrame, future)},
      .api = &ffi::HostApi(),
      .context = &context,
      .stage = context.stage,
      .operands = {kListHeader, operands, kinds_.data(), items.data()},
      .results = {kListHeader, std::ssize(call_.results), kinds_.data(), items.data() + operands},
      .attributes = attributes_->view(),
      .future = nullptr,
  };
  const std::unique_ptr<Error> error(function(&frame));
  if (error != nullptr) throw Error(*error);
  if (frame.future != nullptr) Await(EventPtr(frame.future));
}

}  // namespace tenon
