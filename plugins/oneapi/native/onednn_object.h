#pragma once

#include <memory>
#include <string_view>

#include "code_object.h"
#include "onednn_descriptor.h"

namespace tenon::oneapi::onednn {

// Builds the primitive that a descriptor stands for.
std::unique_ptr<CodeObject> Load(Device& device, std::string_view bytes);

}  // namespace tenon::oneapi::onednn
