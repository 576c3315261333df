// The code objects of one executable, loaded on one GPU.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "arguments.h"
#include "gpus.h"
#include "hip.h"
#include "tenon/driver.h"

namespace tenon::rocm {

struct Kernel {
  void Launch(hip::Stream stream, const TenonLaunch& launch) const;

  hip::Kernel handle;
  std::optional<ArgumentLayout> layout;  // or else it takes only pointers
};

class Module {
 public:
  Module(const Gpu& gpu, std::span<const TenonBytes> objects);

  Kernel& Find(const std::string& symbol);

 private:
  struct Loaded {
    std::string code;  // HIP may read it for as long as it is loaded
    hip::Owned<hip::Module> handle;
  };

  hip::Module Load(std::string_view code);

  const Gpu& gpu_;
  std::deque<Loaded> loaded_;
  std::mutex mutex_;
  std::map<std::string, Kernel> kernels_;
};

}  // namespace tenon::rocm
