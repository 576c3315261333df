// A simulated chip, with its own memory and queues. Your SDK takes the place of this file.
#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <mutex>
#include <queue>
#include <stdexcept>
#include <thread>

namespace simulator {

constexpr size_t kMemoryBytes = size_t{1} << 30;
inline std::atomic<size_t> bytes_in_use = 0;
inline std::atomic<size_t> kernels_run = 0;

inline void* Allocate(size_t size) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  void* memory = nullptr;
  if (size > kMemoryBytes - bytes_in_use || posix_memalign(&memory, 64, size) != 0) return nullptr;
  bytes_in_use += size;
  return memory;
}

inline void Release(void* memory, size_t size) {
  std::free(memory);
  bytes_in_use -= size;
}

// Runs work in order, on a thread of its own. Its destructor finishes what is left.
class Queue {
 public:
  void Submit(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    pending_.push(std::move(work));
    submitted_.notify_one();
  }

 private:
  void Run(const std::stop_token& closing) {
    std::unique_lock lock(mutex_);
    while (submitted_.wait(lock, closing, [this] { return !pending_.empty(); })) {
      const std::function<void()> work = std::move(pending_.front());
      pending_.pop();
      lock.unlock();
      work();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any submitted_;
  std::queue<std::function<void()>> pending_;
  std::jthread thread_{[this](const std::stop_token& closing) { Run(closing); }};
};

// This chip's code is a shared library of the host, and one can be loaded only from a file.
using Code = std::shared_ptr<void>;
using Kernel = void (*)(void* const* arguments, uint32_t core, const volatile int32_t* stop);

inline Code Load(const void* bytes, size_t size) {
  std::string path = std::filesystem::temp_directory_path() / "kernels-XXXXXX";
  const int file = mkstemp(path.data());
  if (file < 0) throw std::runtime_error("Cannot create " + path);
  const bool written = write(file, bytes, size) == static_cast<ssize_t>(size);
  close(file);
  void* library = written ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
  unlink(path.c_str());
  if (!written) throw std::runtime_error("Cannot write " + path);
  if (library == nullptr) throw std::invalid_argument(dlerror());
  return {library, dlclose};
}

inline Kernel Find(const Code& code, const char* name) {
  return reinterpret_cast<Kernel>(dlsym(code.get(), name));
}

}  // namespace simulator
