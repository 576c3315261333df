#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "code_object.h"

namespace tenon::oneapi {

// The objects of one executable. Each stands alone.
class Module {
 public:
  Module(Device& device, std::span<const TenonBytes> objects);

  [[nodiscard]] Kernel& Find(std::string_view name) const;
  [[nodiscard]] const CodeObject& object(size_t index) const { return *objects_.at(index); }

 private:
  std::vector<std::unique_ptr<CodeObject>> objects_;
};

}  // namespace tenon::oneapi
