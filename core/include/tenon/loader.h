// Optional help for drivers in C++ that load a vendor's library at run time, so that they build
// without its SDK and can say what is missing.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <string>
#include <string_view>

#include "tenon/guard.h"

namespace tenon::driver {

// Empty if it is not set.
inline std::string Setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

// What one of a library's results means to a user.
struct Meaning {
  TenonStatus status;
  const char* text;

  [[noreturn]] void Throw(std::string_view function, const std::string& result,
                          std::string_view detail = {}) const {
    throw Error(status, std::string(text) + " (" + std::string(function) + " returned " + result +
                            ")." + std::string(detail));
  }
};

// A call hands its result to `Check(Result, name)`, in the namespace of `Result`, which throws on
// failure. Call `unchecked` to get the result instead.
template <typename Result, typename... Parameters>
struct Function {
  void operator()(Parameters... arguments) const { Check(unchecked(arguments...), name); }

  const char* name;
  Result (*unchecked)(Parameters...) = nullptr;
};

// It is never closed, since it may have started threads.
class SharedLibrary {
 public:
  // Makes the error for a function that the library lacks.
  using Lacks = Error (*)(const std::string& function);

  SharedLibrary(const std::string& path, Lacks lacks)
      : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)),
        failure_(handle_ == nullptr ? dlerror() : ""),  // NOLINT(concurrency-mt-unsafe)
        is_absent_(failure_.starts_with(path + ": cannot open")),
        lacks_(lacks) {}

  [[nodiscard]] bool is_open() const { return handle_ != nullptr; }
  // Why it is not open.
  [[nodiscard]] const std::string& failure() const { return failure_; }
  // False if it is there but does not load, as when it lacks a library of its own.
  [[nodiscard]] bool is_absent() const { return is_absent_; }

  // The library must be open.
  template <typename Pointer>
  void Find(const char* name, Pointer& function) const {
    function = reinterpret_cast<Pointer>(dlsym(handle_, name));
    if (function == nullptr) throw lacks_(name);
  }

  template <typename Result, typename... Parameters>
  void Find(Function<Result, Parameters...>& function) const {
    Find(function.name, function.unchecked);
  }

 private:
  void* handle_;
  std::string failure_;
  bool is_absent_;
  Lacks lacks_;
};

}  // namespace tenon::driver
