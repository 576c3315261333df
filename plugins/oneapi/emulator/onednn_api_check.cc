// Compiles only if what the driver declares of oneDNN agrees with oneDNN's headers.
#include <oneapi/dnnl/dnnl_debug.h>
#include <oneapi/dnnl/dnnl_ze.h>

#include <cstddef>
#include <type_traits>

#include "../native/onednn_api.h"

namespace tenon::oneapi::onednn {
namespace {

// oneDNN's type for each of ours.
template <typename T>
struct Theirs : std::type_identity<T> {};

template <typename Result, typename... Parameters>
struct Theirs<Result(Parameters...)>
    : std::type_identity<typename Theirs<Result>::type(typename Theirs<Parameters>::type...)> {};

#define TENON_SAME_TYPE(ours, theirs)            \
  static_assert(sizeof(ours) == sizeof(theirs)); \
  template <>                                    \
  struct Theirs<ours> : std::type_identity<theirs> {}

TENON_SAME_TYPE(Status, dnnl_status_t);
TENON_SAME_TYPE(DataType, dnnl_data_type_t);
TENON_SAME_TYPE(Propagation, dnnl_prop_kind_t);
TENON_SAME_TYPE(Algorithm, dnnl_alg_kind_t);
TENON_SAME_TYPE(MathMode, dnnl_fpmath_mode_t);
TENON_SAME_TYPE(ScratchpadMode, dnnl_scratchpad_mode_t);
TENON_SAME_TYPE(Query, dnnl_query_t);
TENON_SAME_TYPE(ze::Driver, ze_driver_handle_t);
TENON_SAME_TYPE(ze::Device, ze_device_handle_t);
TENON_SAME_TYPE(ze::Context, ze_context_handle_t);
TENON_SAME_TYPE(ze::CommandList, ze_command_list_handle_t);
TENON_SAME_TYPE(ze::Event*, ze_event_handle_t*);
TENON_SAME_TYPE(const ze::Event*, const ze_event_handle_t*);
TENON_SAME_TYPE(const Version*, const dnnl_version_t*);
TENON_SAME_TYPE(const Argument*, const dnnl_exec_arg_t*);

#define TENON_SAME_FUNCTION(name, signature) \
  static_assert(std::is_same_v<Theirs<signature>::type, decltype(dnnl_##name)>);
TENON_ONEDNN_FUNCTIONS(TENON_SAME_FUNCTION)

static_assert(sizeof(Version) == sizeof(dnnl_version_t));
static_assert(offsetof(Version, major) == offsetof(dnnl_version_t, major));
static_assert(offsetof(Version, hash) == offsetof(dnnl_version_t, hash));
static_assert(offsetof(Version, gpu_runtime) == offsetof(dnnl_version_t, gpu_runtime));
static_assert(sizeof(Argument) == sizeof(dnnl_exec_arg_t));
static_assert(offsetof(Argument, memory) == offsetof(dnnl_exec_arg_t, memory));

constexpr bool Equal(auto ours, auto theirs) {
  return static_cast<int64_t>(ours) == static_cast<int64_t>(theirs);
}

static_assert(Equal(kMajorVersion, DNNL_VERSION_MAJOR));
static_assert(Equal(kRuntimeLevelZero, DNNL_RUNTIME_ZE));
static_assert(Equal(kMaxAxes, DNNL_MAX_NDIMS));
static_assert(Equal(Status::kSuccess, dnnl_success));
static_assert(Equal(Status::kOutOfMemory, dnnl_out_of_memory));
static_assert(Equal(Status::kUnimplemented, dnnl_unimplemented));
static_assert(Equal(DataType::kF16, dnnl_f16));
static_assert(Equal(DataType::kBf16, dnnl_bf16));
static_assert(Equal(DataType::kF32, dnnl_f32));
static_assert(Equal(DataType::kS32, dnnl_s32));
static_assert(Equal(DataType::kS8, dnnl_s8));
static_assert(Equal(DataType::kU8, dnnl_u8));
static_assert(Equal(DataType::kF64, dnnl_f64));
static_assert(Equal(Propagation::kForwardInference, dnnl_forward_inference));
static_assert(Equal(Algorithm::kConvolutionDirect, dnnl_convolution_direct));
static_assert(Equal(MathMode::kStrict, dnnl_fpmath_mode_strict));
static_assert(Equal(ScratchpadMode::kUser, dnnl_scratchpad_mode_user));
static_assert(Equal(Query::kImplementationName, dnnl_query_impl_info_str));
static_assert(Equal(Query::kScratchpad, dnnl_query_scratchpad_md));
static_assert(Equal(kSource, DNNL_ARG_SRC));
static_assert(Equal(kDestination, DNNL_ARG_DST));
static_assert(Equal(kWeights, DNNL_ARG_WEIGHTS));
static_assert(Equal(kScratchpad, DNNL_ARG_SCRATCHPAD));

}  // namespace
}  // namespace tenon::oneapi::onednn
