// Runs one kernel through the driver, so that an emulator can test another architecture's code.
//
//     run_kernel NAME TASKS WORKERS OBJECT... -- BUFFER...
//
// Each buffer is a file, which is rewritten with what the kernel left in it.
#include <algorithm>
#include <fstream>
#include <iostream>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "tenon/driver.h"

extern "C" const TenonDriver* TenonGetDriver();

namespace {

std::string ReadFile(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("Cannot read " + path);
  std::ostringstream contents;
  contents << file.rdbuf();
  return contents.str();
}

void Run(const std::vector<std::string>& words) {
  const auto separator = std::ranges::find(words, "--");
  if (separator == words.end() || separator - words.begin() < 3) {
    throw std::runtime_error("Usage: run_kernel NAME TASKS WORKERS OBJECT... -- BUFFER...");
  }
  const TenonDriver& driver = *TenonGetDriver();
  const auto check = [&](TenonStatus status) {
    if (status != TENON_OK) throw std::runtime_error(driver.last_error());
  };
  TenonDevice* device = nullptr;
  TenonStream* stream = nullptr;
  check(driver.device_open(0, &device));
  check(driver.stream_create(device, &stream));

  std::vector<std::string> files(words.begin() + 3, separator);
  std::vector<TenonBytes> objects;
  for (std::string& file : files) {
    file = ReadFile(file);
    objects.push_back({file.data(), file.size()});
  }
  TenonModule* module = nullptr;
  TenonKernel* kernel = nullptr;
  check(driver.module_load(device, objects.data(), objects.size(), &module));
  check(driver.module_kernel(module, words[0].c_str(), &kernel));

  const std::span paths(separator + 1, words.end());
  std::vector<void*> buffers(paths.size());
  std::vector<size_t> sizes;
  for (size_t i = 0; i < paths.size(); ++i) {
    const std::string contents = ReadFile(paths[i]);
    sizes.push_back(contents.size());
    check(driver.allocate(device, sizes[i], &buffers[i]));
    check(driver.copy(stream, TENON_COPY_TO_DEVICE, buffers[i], contents.data(), sizes[i]));
  }
  const TenonLaunch launch{.struct_size = sizeof(TenonLaunch),
                           .kernel = kernel,
                           .arguments = buffers.data(),
                           .argument_count = buffers.size(),
                           .grid = {static_cast<uint32_t>(std::stoul(words[1])), 1, 1},
                           .block = {static_cast<uint32_t>(std::stoul(words[2])), 1, 1},
                           .shared_bytes = 0,
                           .stop = nullptr};
  check(driver.launch(stream, &launch));
  for (size_t i = 0; i < paths.size(); ++i) {
    std::ofstream file(paths[i], std::ios::binary);
    file.write(static_cast<const char*>(buffers[i]), static_cast<std::streamsize>(sizes[i]));
    if (!file.flush()) throw std::runtime_error("Cannot write " + paths[i]);
    driver.release(device, buffers[i], sizes[i]);
  }
  driver.module_unload(module);
}

}  // namespace

int main(int count, char** words) {
  try {
    Run({words + 1, words + count});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
