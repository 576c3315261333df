// `jax_tenon._core`: the PJRT table, with Python as its host.
#include <cxxabi.h>
#include <dlfcn.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <map>
#include <string>

#include "base/array_type.h"
#include "base/error.h"
#include "base/thread_id.h"
#include "bindings/headroom.h"
#include "llvm/job.h"
#include "llvm/llvmlite.h"
#include "pjrt/api.h"
#include "pjrt/forwarding.h"
#include "runtime/call_queue.h"
#include "runtime/compiler.h"
#include "runtime/driver_device.h"
#include "runtime/exit_hook.h"
#include "runtime/ffi_host.h"
#include "runtime/idle_memory.h"
#include "runtime/interrupts.h"
#include "runtime/lending.h"
#include "runtime/peers.h"
#include "runtime/recorder.h"
#include "runtime/transfer.h"

namespace nb = nanobind;

namespace tenon {
namespace {

nb::str ToPython(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

std::string_view View(nb::handle bytes) {
  const auto checked = nb::cast<nb::bytes>(bytes);
  return {checked.c_str(), checked.size()};
}

nb::bytes ToBytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }

// Once Python is shutting down, it ends a thread that asks for the GIL by unwinding its stack. No
// frame above could survive that, so the thread sleeps here until the process ends.
template <typename Body>
auto OrSleepThroughExit(const Body& body) {
  try {
    return body();
  } catch (const abi::__forced_unwind&) {
    while (true) pause();
  }
}

template <typename... Arguments>
nb::object Call(nb::handle host, const char* name, const Arguments&... arguments) {
  const nb::object function = host.attr(name);
  const nb::tuple packed = nb::make_tuple(arguments...);
  PyObject* result =
      OrSleepThroughExit([&] { return PyObject_CallObject(function.ptr(), packed.ptr()); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// Holds the GIL. JAX compiles on threads that Python has not seen, whose state ends with this.
class GilScope {
 public:
  GilScope() {
    if (foreign_thread_) ++foreign_threads;
    state_ = OrSleepThroughExit([] { return PyGILState_Ensure(); });
  }
  GilScope(const GilScope&) = delete;
  GilScope& operator=(const GilScope&) = delete;
  ~GilScope() {
    // Python 3.11 frees the state twice if it destroys a thread-local object that takes the GIL,
    // as an MLIR context does.
    if (PY_VERSION_HEX < 0x030C0000 && foreign_thread_) PyThreadState_Clear(PyThreadState_Get());
    PyGILState_Release(state_);
    if (foreign_thread_) --foreign_threads;
  }

  static inline std::atomic<int> foreign_threads = 0;

 private:
  bool foreign_thread_ = PyGILState_GetThisThreadState() == nullptr;
  PyGILState_STATE state_;
};

// Calls `use` with `jax_tenon.jax_bridge.host` under the GIL, and turns what Python raises into an
// `Error`. The module is looked up each time, so no Python object outlives the interpreter.
template <typename Use>
auto WithPython(const Use& use) {
  if (Py_IsInitialized() == 0) Fail(Code::kCancelled, "Python is shutting down.");
  const GilScope gil;
  try {
    const nb::module_ host = nb::module_::import_("jax_tenon.jax_bridge.host");
    try {
      return use(host);
    } catch (const nb::python_error& error) {
      const nb::object status = Call(host, "describe_error", error.value());
      Fail(static_cast<Code>(nb::cast<int>(status[0])), View(nb::object(status[1])));
    }
  } catch (const nb::python_error& error) {
    Fail(Code::kInternal, error.what());
  }
}

// As `WithPython`, for the steps of compiling, which must work wherever JAX's own do.
template <typename Use>
auto WithHeadroom(const Use& use) {
  if (Py_IsInitialized() == 0) Fail(Code::kCancelled, "Python is shutting down.");
  const GilScope gil;
  const RecursionHeadroom headroom;
  return WithPython(use);
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    OrSleepThroughExit([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// What JAX attaches to an execution that has callbacks: XLA's `FfiLoadedHostCallbacks`.
struct LoadedCallbacks {
  PyObject** callables;
  uint32_t count;
};

nb::object FindCallable(const nb::module_& host, const ffi::CallFrame& frame) {
  const ffi::Attributes& attributes = frame.attributes;
  const auto* index = attributes.size == 1 && attributes.kinds[0] == ffi::kScalarKind
                          ? static_cast<const ffi::Scalar*>(attributes.values[0])
                          : nullptr;
  if (index == nullptr || ElementType::FromXla(index->element).name != "uint64") {
    Fail(Code::kInvalidArgument, "A Python callback takes one attribute, a uint64 index.");
  }
  const uint64_t position = *static_cast<const uint64_t*>(index->value);
  if (frame.context->callback_table != 0) {
    return Call(host, "find_callback", frame.context->callback_table, position);
  }
  // The callbacks are the only user data that JAX attaches. Their type id is private to jaxlib.
  const std::span<const ffi::UserData> user_data = frame.context->user_data;
  const auto* callbacks =
      user_data.size() == 1 ? static_cast<const LoadedCallbacks*>(user_data[0].data) : nullptr;
  if (callbacks == nullptr || position >= callbacks->count) {
    Fail(Code::kFailedPrecondition, "JAX did not supply Python callback ", position, ".");
  }
  return nb::borrow(callbacks->callables[position]);
}

// Each as `(element, shape, memoryview)`. The views are valid only during the call.
nb::list DescribeBuffers(const ffi::Buffers& buffers, int access) {
  nb::list described;
  for (const ffi::Buffer* buffer : std::span(buffers.items, static_cast<size_t>(buffers.size))) {
    const ArrayType type(ElementType::FromXla(buffer->element),
                         {buffer->dims, static_cast<size_t>(buffer->rank)});
    nb::list shape;
    for (const int64_t dim : type.dims()) shape.append(dim);
    char nothing = 0;
    const nb::object memory = nb::steal(
        PyMemoryView_FromMemory(type.bytes() > 0 ? static_cast<char*>(buffer->data) : &nothing,
                                static_cast<Py_ssize_t>(type.bytes()), access));
    if (!memory.is_valid()) throw nb::python_error();
    described.append(nb::make_tuple(ToPython(type.element().name), shape, memory));
  }
  return described;
}

// Stands in for jaxlib's handler, which needs an instantiate stage that jaxlib does not export.
ffi::Status CallPython(ffi::CallFrame* frame) {
  try {
    WithPython([&](const nb::module_& host) {
      try {
        Call(host, "run_callback", FindCallable(host, *frame),
             DescribeBuffers(frame->operands, PyBUF_READ),
             DescribeBuffers(frame->results, PyBUF_WRITE));
      } catch (const nb::python_error& error) {
        if (!error.matches(PyExc_KeyboardInterrupt)) throw;
        // The caller of the program is the one who must see it.
        if (InterruptScope::Interrupted()) PyErr_SetInterruptEx(SIGINT);
        Fail(Code::kCancelled, "A callback was interrupted.");
      }
    });
    return nullptr;
  } catch (const Error& error) {
    return new Error(error);
  }
}

// Python keeps what it captured under a number, so that nothing here needs the GIL to be freed.
class PythonCaller final : public Caller {
 public:
  explicit PythonCaller(int64_t number) : number_(number) {}
  PythonCaller(const PythonCaller&) = delete;
  PythonCaller& operator=(const PythonCaller&) = delete;
  ~PythonCaller() override {
    if (number_ != 0) static_cast<void>(OutcomeOf([&] { Impersonate([] {}); }));
  }

  // This also gives the thread one Python state for all the run's callbacks.
  void Impersonate(const std::function<void()>& body) override {
    Outcome outcome;
    WithPython([&](const nb::module_& host) {
      const auto run = [&] {
        --GilScope::foreign_threads;  // exit waits for those, but not for a daemon's program
        {
          const WithoutGil released;
          outcome = OutcomeOf(body);
        }
        ++GilScope::foreign_threads;
      };
      Call(host, "run_as_caller", std::exchange(number_, 0), nb::cpp_function(run));
    });
    if (outcome) throw Error(*outcome);
  }

 private:
  int64_t number_;
};

class PythonHost final : public Host {
 public:
  std::string CompilerVersion(std::string_view backend) override {
    return WithHeadroom([&](const nb::module_& host) {
      return std::string(View(Call(host, "compiler_version", ToPython(backend))));
    });
  }

  Compiled Compile(const CompileRequest& request) override {
    return WithHeadroom([&](const nb::module_& host) {
      const nb::object context = Call(nb::module_::import_("contextvars"), "copy_context");
      Compiled compiled;
      const auto compile = [&](const nb::module_& /*host*/) {
        const nb::object reply =
            Call(context, "run", host.attr("find_or_compile"), ToPython(request.backend),
                 ToBytes(request.source), ToPython(request.target), ToPython(request.cache_key));
        const nb::object program = reply[0];
        compiled = {std::string(View(program)), nb::cast<bool>(reply[1])};
      };
      // In place if it can be: Ctrl-C, profilers and the locks of imports belong to a thread.
      if (HasStackHeadroom()) {
        compile(host);
      } else {
        const WithoutGil released;
        RunOnLargeStack([&] { WithHeadroom(compile); });
      }
      return compiled;
    });
  }

  // A handler of the user's may only want to finish the step and save, so it gets one chance. This
  // runs no bytecode, which could take an interrupt that is already waiting.
  int InterruptsToStop() override {
    if (Py_IsInitialized() == 0) return 0;
    return WithPython([](const nb::module_& /*host*/) {
      const nb::module_ signal = nb::module_::import_("_signal");
      return Call(signal, "getsignal", SIGINT).is(signal.attr("default_int_handler")) ? 1 : 2;
    });
  }

  // jaxlib would ask for the GIL, and crash when Python unwinds the thread.
  void SleepIfExiting() override {
    if (Py_IsInitialized() != 0 || ThreadId() == getpid()) return;
    while (true) pause();
  }

  std::unique_ptr<Caller> CaptureCaller() override {
    if (Py_IsInitialized() == 0) return nullptr;
    return WithPython([](const nb::module_& host) -> std::unique_ptr<Caller> {
      try {
        const auto number = nb::cast<int64_t>(Call(host, "capture_caller"));
        return number != 0 ? std::make_unique<PythonCaller>(number) : nullptr;
      } catch (const nb::python_error& error) {
        if (!error.matches(PyExc_KeyboardInterrupt)) throw;
        PyErr_SetInterruptEx(SIGINT);  // for when the call returns
        return nullptr;
      }
    });
  }

  bool IsLockHeld() override {
    // Every CPython has it, but the stable ABI does not list it.
    static const auto check = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "PyGILState_Check"));
    return check != nullptr && check() != 0;
  }

  void Unlocked(const std::function<void()>& wait) override {
    const GilScope gil;
    const WithoutGil released;
    wait();
  }

  ffi::Handler FindHandler(std::string_view name) override {
    if (name == "xla_ffi_python_cpu_callback" ||
        name == "xla_ffi_partitioned_python_cpu_callback") {
      return {.execute = CallPython, .packs_sub_byte = false, .calls_host = true};
    }
    return WithHeadroom([&](const nb::module_& host) {
      const nb::object stages = Call(host, "find_handler", ToPython(name));
      const auto function = [](const nb::object& capsule) {
        if (capsule.is_none()) return ffi::HandlerFunction{};
        return reinterpret_cast<ffi::HandlerFunction>(nb::cast<nb::capsule>(capsule).data());
      };
      return ffi::Handler{.instantiate = function(stages[0]),
                          .execute = function(stages[1]),
                          .calls_host = name == "xla_buffer_python_cpu_callback"};
    });
  }
};

constexpr const char* kApiCapsule = "pjrt_c_api";

nb::capsule PjrtApi(int64_t major, int64_t minor, int64_t patch) {
  // Never destroyed: other threads may be compiling while the process exits.
  static auto* const host = new PythonHost;
  return {pjrt::GetApi({host, {major, minor, patch}, &DiskCache::Shared()}), kApiCapsule};
}

nb::capsule LoadPjrtLibrary(const nb::bytes& path) {
  return {&pjrt::LoadPjrtLibrary(std::string(View(path))), kApiCapsule};
}

nb::capsule Forward(const nb::capsule& library, const char* backend, const char* version) {
  const auto rewrite = [backend = std::string(backend)](std::string_view code,
                                                        std::string_view device_kind) {
    return WithPython([&](const nb::module_& host) -> std::optional<std::string> {
      const nb::object rewritten =
          Call(host, "rewrite_program", ToPython(backend), ToBytes(code), ToPython(device_kind));
      if (rewritten.is_none()) return std::nullopt;
      return std::string(View(rewritten));
    });
  };
  const auto report_refusal = [backend = std::string(backend)](std::string_view cause) {
    WithPython([&](const nb::module_& host) {
      Call(host, "report_refusal", ToPython(backend), ToPython(cause));
    });
  };
  const auto& api = *static_cast<const PJRT_Api*>(library.data(kApiCapsule));
  return {pjrt::Forward(api, version, {rewrite, report_refusal}), kApiCapsule};
}

// Acts once Python has ended, when nothing of the user's can run any more.
void FinishDevicesAtExit(bool release) {
  const auto finish = [] { RunExitHooks(ExitStage::kFinishWork); };
  const auto finish_and_release = [] {
    RunExitHooks(ExitStage::kFinishWork);
    RunExitHooks(ExitStage::kRelease);
  };
  IdleMemory::Shared().Stop();
  Py_AtExit(release ? +finish_and_release : +finish);
}

void BeforeFork() {
  constexpr std::chrono::seconds kPatienceWithOtherThreads{5};
  if (!AnyWorkQueued()) return;
  const WithoutGil released;
  FinishWorkBeforeFork(kPatienceWithOtherThreads);
}

void AfterForkInChild() {
  RecursionHeadroom::ForgetOtherThreads();
  FailInheritedWork();
}

nb::object CallWithHeadroom(nb::handle function) {
  const RecursionHeadroom headroom;
  return Call(function, "__call__");
}

void StartLlvmJob(Job* job, const nb::bytes& library, const char* text, const char* triple,
                  const char* cpu, const char* features, int level, bool wants_text, int workers) {
  // LLVM's static objects must outlive its jobs.
  [[maybe_unused]] static const int registered = Py_AtExit(&Job::Shutdown);
  LlvmRequest request{std::string(View(library)), text, triple, cpu, features, level, wants_text};
  const size_t size = request.text.size();
  new (job) Job([request = std::move(request)] { return RunLlvm(request); }, size, workers);
}

nb::bytes AwaitJob(Job& job) {
  const std::string_view result = [&]() -> std::string_view {
    const WithoutGil released;
    return job.Wait();
  }();
  return ToBytes(result);
}

void RegisterFfiType(const char* name, const nb::capsule& type_id, nb::handle type_info) {
  const auto* info =
      type_info.is_none()
          ? nullptr
          : static_cast<const ffi::TypeInfo*>(nb::cast<nb::capsule>(type_info).data());
  auto& id = *static_cast<int64_t*>(type_id.data());
  id = ffi::RegisterType(name, id, info != nullptr ? info->deleter : nullptr);
}

nb::tuple MemoryPlan(const nb::bytes& encoded) {
  const Program program = ReadProgram(View(encoded));
  const Plan plan = MakePlan(program);
  nb::list temporaries;
  for (size_t slot = 0; slot < plan.places.size(); ++slot) {
    const Place& place = plan.places[slot];
    if (!place.is_temporary) continue;
    temporaries.append(nb::make_tuple(slot, place.offset, program.slots[slot].size,
                                      place.first_step, place.last_step));
  }
  return nb::make_tuple(plan.arena_bytes, plan.peak_live_bytes, temporaries);
}

nb::list FinishRecording(Recording& recording) {
  std::map<const Executable*, nb::object> programs;
  nb::list runs;
  for (const auto& run : recording.Finish()) {
    nb::object& program = programs[run->executable.get()];
    if (!program.is_valid()) {
      const Recipe& recipe = run->executable->recipe;
      program = nb::make_tuple(ToBytes(run->executable->program.encoded), ToPython(recipe.backend),
                               ToPython(recipe.target), ToBytes(recipe.source));
    }
    nb::list totals;
    for (const StepTotal& total : run->totals) {
      totals.append(nb::make_tuple(total.count, total.Nanoseconds()));
    }
    runs.append(nb::make_tuple(program, run->device, run->end - run->start, totals));
  }
  return runs;
}

nb::object MissingHardware(const nb::bytes& driver_library) {
  const TenonDriver& driver = LoadDriver(std::string(View(driver_library)));
  int32_t count = 0;
  if (driver.device_count(0, &count) != TENON_UNAVAILABLE) return nb::none();
  return ToPython(driver.last_error());
}

nb::list DescribeDevices(const nb::bytes& driver_library, int wanted) {
  const TenonDriver& driver = LoadDriver(std::string(View(driver_library)));
  nb::list devices;
  for (int ordinal = 0, count = CountDevices(driver, wanted); ordinal < count; ++ordinal) {
    const DriverDevice device(driver, ordinal);
    const TenonDeviceInfo& info = device.info();
    devices.append(nb::make_tuple(ToPython(info.kind), ToPython(info.target), info.memory_bytes));
  }
  return devices;
}

void JoinPeers(const nb::bytes& library, int index, const nb::list& hosts, double timeout) {
  std::vector<std::string> names;
  for (const nb::handle host : hosts) names.emplace_back(View(host));
  Peers::Join(std::string(View(library)), index, names, Peers::Seconds(timeout));
}

nb::object LeavePeers() {
  const std::optional<std::vector<int>> lost = Peers::Joined()->Leave();
  if (!lost) return nb::none();
  nb::list listed;
  for (const int process : *lost) listed.append(process);
  return listed;
}

nb::object FindInCache(const nb::bytes& key) {
  const std::optional<std::string> value = DiskCache::Shared().Find(View(key));
  return value ? nb::object(ToBytes(*value)) : nb::none();
}

void StoreInCache(const nb::bytes& key, const nb::bytes& value) {
  DiskCache::Shared().Store(View(key), View(value));
}

nb::tuple CacheSettings() {
  const DiskCacheSettings& settings = DiskCache::Shared().settings();
  return nb::make_tuple(ToBytes(settings.folder), settings.enabled, settings.capacity,
                        ToPython(settings.problem));
}

nb::tuple MeasureCache() {
  const DiskCache::Usage usage = DiskCache::Shared().Measure();
  return nb::make_tuple(usage.entries, usage.bytes);
}

}  // namespace
}  // namespace tenon

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // a daemon thread may hold its jobs when the process exits
  nb::module_::import_("os").attr("register_at_fork")(
      nb::arg("after_in_child") = nb::cpp_function(&tenon::AfterForkInChild));
  module.def("finish_work_before_fork", &tenon::BeforeFork);
  module.def("call_with_headroom", &tenon::CallWithHeadroom);
  module.def("tick_idle_memory", [] { return tenon::IdleMemory::Shared().Tick(); });
  module.def("pjrt_api", &tenon::PjrtApi);
  module.def("load_pjrt_library", &tenon::LoadPjrtLibrary);
  module.def("forward", &tenon::Forward);
  module.def("register_ffi_type", &tenon::RegisterFfiType, nb::arg("name"), nb::arg("type_id"),
             nb::arg("type_info").none());
  module.def("find_in_cache", &tenon::FindInCache);
  module.def("store_in_cache", &tenon::StoreInCache);
  module.def("cache_settings", &tenon::CacheSettings);
  module.def("measure_cache", &tenon::MeasureCache);
  module.def("clear_cache", [] { tenon::DiskCache::Shared().Clear(); });
  module.def("foreign_threads", [] { return tenon::GilScope::foreign_threads.load(); });
  module.def("finish_devices_at_exit", &tenon::FinishDevicesAtExit, nb::arg("release"));
  module.def("take_unreported_errors", [] {
    nb::list messages;
    for (const tenon::Error& error : tenon::TakeUnreportedErrors()) {
      messages.append(tenon::ToBytes(error.what()));
    }
    return messages;
  });
  module.def("is_in_queued_call", [] { return tenon::RunScope::CurrentTask() != nullptr; });
  module.def("set_lending", [](bool lends) { return std::exchange(tenon::is_lending, lends); });
  module.def("set_views_must_share", [](bool must) { tenon::views_must_share = must; });
  module.def("outdate_compilers", &tenon::Compiler::OutdateAll);
  module.def("skip_first_key", &tenon::Compiler::SkipFirstKey);
  module.def("memory_plan", &tenon::MemoryPlan);
  module.def("missing_hardware", &tenon::MissingHardware);
  module.def("describe_devices", &tenon::DescribeDevices);
  module.def("join_peers", &tenon::JoinPeers);
  module.def("leave_peers", &tenon::LeavePeers);
  nb::class_<tenon::Job>(module, "LlvmJob")
      .def("__init__", &tenon::StartLlvmJob)
      .def("wait", &tenon::AwaitJob);
  nb::class_<tenon::Recording>(module, "Recording")
      .def("__init__", [](tenon::Recording* self) { new (self) tenon::Recording(false); })
      .def("finish", &tenon::FinishRecording);
}
