// What a SPIR-V module uses.
#pragma once

#include <string_view>

namespace standin {

// False only if nothing in the SPIR-V module can tell how work-items form sub-groups.
bool MayUseSubgroups(std::string_view spirv);
bool DeclaresFloat64(std::string_view spirv);

}  // namespace standin
