// The PJRT library for clients other than JAX. `tenon library` copies it beside a driver and a file
// of settings, which it finds by its own name. It compiles in a child process.
#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <sstream>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "pjrt/api.h"

namespace tenon {
namespace {

// The descriptor on which the child replies: a byte that it sets last, to one more than a PJRT
// code, and then the program or the message.
constexpr int kReplyDescriptor = 3;
// In place of a PJRT code: the program is good, but only for now.
constexpr int kTemporary = 100;

// Unlike a pipe it never fills, and raises no SIGPIPE in the client.
File MemoryFile() {
  const File low(memfd_create("tenon", MFD_CLOEXEC));
  // Clear of the descriptors that the child is given.
  const int high = fcntl(low.descriptor(), F_DUPFD_CLOEXEC, kReplyDescriptor + 1);
  if (high < 0) Fail(Code::kResourceExhausted, "Cannot make a file in memory: ", SystemError());
  return File(high);
}

void RunChild(std::vector<std::string> command, const File& input, const File& reply) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.descriptor(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, reply.descriptor(), kReplyDescriptor);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    errno = error;
    Fail(Code::kUnavailable, "Compiling needs Python, but ", command[0],
         " cannot start: ", SystemError(), ".");
  }
  // The status is not needed, and is lost if the client ignores SIGCHLD.
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
}

class ChildProcessHost final : public Host {
 public:
  ChildProcessHost(std::string backend, std::string version, std::string python)
      : backend_(std::move(backend)), version_(std::move(version)), python_(std::move(python)) {}

  std::string CompilerVersion(std::string_view backend) override {
    if (backend != backend_) {
      Fail(Code::kInvalidArgument, "This library is for tenon_", backend_, ", not tenon_", backend,
           ".");
    }
    return version_;
  }

  Compiled Compile(const CompileRequest& request) override {
    const File input = MemoryFile();
    const File output = MemoryFile();
    if (!input.Write(request.source) || lseek(input.descriptor(), 0, SEEK_SET) != 0) {
      Fail(Code::kResourceExhausted, "Cannot pass the program on: ", SystemError());
    }
    // With -P, nothing is imported from the client's working directory.
    RunChild({python_, "-P", "-m", "jax_tenon.runtime.compiler_process", backend_, version_,
              std::string(request.target), std::string(request.cache_key)},
             input, output);
    std::string reply = output.ReadAll().value_or("");
    if (reply.empty() || reply[0] == 0) {
      Fail(Code::kInternal, "The compiler's process, ", python_,
           ", ended with no reply. Its standard error may say why.");
    }
    const int code = reply[0] - 1;
    reply.erase(0, 1);
    if (code != 0 && code != kTemporary) Fail(static_cast<Code>(code), reply);
    return {std::move(reply), code == kTemporary};
  }

  ffi::Handler FindHandler(std::string_view name) override {
    Fail(Code::kNotFound, "No FFI handler is registered for ", name,
         ". Outside JAX, supply it with PJRT_FFI_Register_Handler.");
  }

 private:
  std::string backend_;
  std::string version_;
  std::string python_;
};

std::string OwnPath() {
  Dl_info info{};
  if (dladdr(reinterpret_cast<void*>(&OwnPath), &info) == 0) return "";
  const std::unique_ptr<char, decltype(&std::free)> path(realpath(info.dli_fname, nullptr),
                                                         std::free);
  return path != nullptr ? path.get() : info.dli_fname;
}

pjrt::Environment ReadEnvironment() {
  const std::string library = OwnPath();
  const std::string path = library + ".conf";
  std::map<std::string, std::string> settings;
  std::ifstream file(path);
  for (std::string key, value; std::getline(file, key, '=') && std::getline(file, value);) {
    settings[key] = value;
  }

  pjrt::Environment environment;
  for (const char* key : {"backend", "driver", "compiler", "stablehlo"}) {
    if (!settings[key].empty()) continue;
    environment.problem = Concat(path, " is missing or lacks the setting ", key,
                                 ". Use the library whose path `tenon library` prints.");
  }
  // A driver in an extension module cannot be loaded without Python's symbols. Python never starts.
  const std::string& libpython = settings["libpython"];
  if (!libpython.empty() && dlsym(RTLD_DEFAULT, "Py_IsInitialized") == nullptr &&
      dlopen(libpython.c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr) {
    environment.problem = Concat("The driver is a Python extension, and needs ", dlerror());
  }
  // Never destroyed: other threads may be compiling while the process exits.
  environment.host =
      new ChildProcessHost(settings["backend"], settings["compiler"], settings["python"]);
  std::istringstream version(settings["stablehlo"]);
  for (int64_t& number : environment.stablehlo_version) (version >> number).ignore();
  environment.disk_cache = &DiskCache::Shared();
  environment.defaults.backend = settings["backend"];
  environment.defaults.platform_name = settings["platform_name"];
  const std::string& driver = settings["driver"];
  environment.defaults.driver_library =
      driver.starts_with('/') ? driver : library.substr(0, library.rfind('/') + 1) + driver;
  return environment;
}

}  // namespace
}  // namespace tenon

extern "C" [[gnu::visibility("default")]] const PJRT_Api* GetPjrtApi() {
  try {
    static const PJRT_Api* const api = tenon::pjrt::GetApi(tenon::ReadEnvironment());
    return api;
  } catch (const std::exception&) {
    return nullptr;
  }
}
