// The part of oneDNN's C API that the driver uses. emulator/onednn_api_check.cc compares it with
// the real headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

#include "level_zero_abi.h"

struct dnnl_engine;
struct dnnl_memory;
struct dnnl_memory_desc;
struct dnnl_primitive;
struct dnnl_primitive_attr;
struct dnnl_primitive_desc;
struct dnnl_stream;

namespace tenon::oneapi::onednn {

inline constexpr int kMajorVersion = 3;
inline constexpr unsigned kRuntimeLevelZero = 1024;
inline constexpr int kMaxAxes = 12;

enum class Status : int { kSuccess = 0, kOutOfMemory = 1, kUnimplemented = 3 };
enum class DataType : int { kUndefined, kF16, kBf16, kF32, kS32, kS8, kU8, kF64 };
enum class Propagation : int { kForwardInference = 96 };
enum class Algorithm : int { kConvolutionDirect = 1 };
enum class MathMode : int { kStrict = 0 };
enum class ScratchpadMode : int { kUser = 1 };
enum class Query : int { kImplementationName = 8, kScratchpad = 136 };

inline constexpr int kSource = 1;
inline constexpr int kDestination = 17;
inline constexpr int kWeights = 33;
inline constexpr int kScratchpad = 80;

struct Version {
  int major;
  int minor;
  int patch;
  const char* hash;
  unsigned cpu_runtime;
  unsigned gpu_runtime;
};

struct Argument {
  int role;
  dnnl_memory* memory;
};

using Layout = const dnnl_memory_desc*;
using Extents = const int64_t*;

// Each name is without its `dnnl_`.
// clang-format off
#define TENON_ONEDNN_FUNCTIONS(F)                                                                  \
  F(version, const Version*())                                                                     \
  F(status2str, const char*(Status))                                                               \
  F(get_primitive_cache_capacity, Status(int*))                                                    \
  F(set_primitive_cache_capacity, Status(int))                                                     \
  F(engine_destroy, Status(dnnl_engine*))                                                          \
  F(stream_destroy, Status(dnnl_stream*))                                                          \
  F(memory_destroy, Status(dnnl_memory*))                                                          \
  F(memory_desc_create_with_strides, Status(dnnl_memory_desc**, int, Extents, DataType, Extents))  \
  F(memory_desc_get_size, size_t(Layout))                                                          \
  F(memory_desc_destroy, Status(dnnl_memory_desc*))                                                \
  F(primitive_attr_create, Status(dnnl_primitive_attr**))                                          \
  F(primitive_attr_set_deterministic, Status(dnnl_primitive_attr*, int))                           \
  F(primitive_attr_set_fpmath_mode, Status(dnnl_primitive_attr*, MathMode))                        \
  F(primitive_attr_set_scratchpad_mode, Status(dnnl_primitive_attr*, ScratchpadMode))              \
  F(primitive_attr_destroy, Status(dnnl_primitive_attr*))                                          \
  F(matmul_primitive_desc_create,                                                                  \
    Status(dnnl_primitive_desc**, dnnl_engine*, Layout, Layout, Layout, Layout,                    \
           const dnnl_primitive_attr*))                                                            \
  F(convolution_forward_primitive_desc_create,                                                     \
    Status(dnnl_primitive_desc**, dnnl_engine*, Propagation, Algorithm, Layout, Layout, Layout,    \
           Layout, Extents, Extents, Extents, Extents, const dnnl_primitive_attr*))                \
  F(primitive_desc_query, Status(const dnnl_primitive_desc*, Query, int, void*))                   \
  F(primitive_desc_query_md, Layout(const dnnl_primitive_desc*, Query, int))                       \
  F(primitive_desc_destroy, Status(dnnl_primitive_desc*))                                          \
  F(primitive_create, Status(dnnl_primitive**, const dnnl_primitive_desc*))                        \
  F(primitive_destroy, Status(dnnl_primitive*))                                                    \
  F(ze_interop_engine_create,                                                                      \
    Status(dnnl_engine**, ze::Driver, ze::Device, ze::Context))                                    \
  F(ze_interop_stream_create,                                                                      \
    Status(dnnl_stream**, dnnl_engine*, ze::CommandList, int))                                     \
  F(ze_interop_memory_create, Status(dnnl_memory**, Layout, dnnl_engine*, int, void**))            \
  F(ze_interop_primitive_execute,                                                                  \
    Status(const dnnl_primitive*, dnnl_stream*, int, const Argument*, int,                         \
           const ze::Event*, ze::Event*))
// clang-format on

struct Api {
#define TENON_DECLARE(name, signature) std::add_pointer_t<signature> name = nullptr;
  TENON_ONEDNN_FUNCTIONS(TENON_DECLARE)
#undef TENON_DECLARE

  std::string description;  // the version, and the hash of its source
};

// Opens the library on first use. Throws UNAVAILABLE if none is installed, and UNIMPLEMENTED if
// the one that is cannot be used.
const Api& GetApi();

}  // namespace tenon::oneapi::onednn
