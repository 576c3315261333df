#ifndef TENON_PJRT_EXECUTABLE_H_
#define TENON_PJRT_EXECUTABLE_H_

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "pjrt/extensions.h"
#include "pjrt/objects.h"

// Holds, in the shapes that PJRT returns them, the answers to questions about an executable.
struct PJRT_Executable {
  PJRT_Executable(std::shared_ptr<const tenon::Executable> compiled,
                  tenon::pjrt::CompileOptions compiled_with);

  std::shared_ptr<const tenon::Executable> executable;
  tenon::pjrt::CompileOptions options;
  std::vector<PJRT_Buffer_Type> output_elements;
  std::vector<int64_t> output_dims;
  std::vector<size_t> output_ranks;
  std::vector<const char*> output_kinds;
  std::vector<size_t> output_kind_sizes;
  std::vector<PJRT_NamedValue> costs;
  tenon::pjrt::LayoutList parameter_layouts;
  tenon::pjrt::LayoutList output_layouts;

  std::once_flag hlo_view_made;
  std::string hlo_view;
};

#endif  // TENON_PJRT_EXECUTABLE_H_
