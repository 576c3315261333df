// Runs programs on the fake driver, as each kind of device that a driver can describe.
#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>
#include <numeric>
#include <thread>

#include "fails_with.h"
#include "fake_driver.h"
#include "programs.h"
#include "runtime/client.h"
#include "runtime/host_memory.h"
#include "runtime/idle_memory.h"
#include "runtime/interrupts.h"
#include "runtime/loaded_program.h"
#include "runtime/recorder.h"
#include "runtime/transfer.h"

namespace tenon::testing {
namespace {

using BufferPtr = std::unique_ptr<Buffer>;

std::shared_ptr<const ArrayType> VectorType(size_t count) {
  return std::make_shared<ArrayType>(ElementType::Named("int32"),
                                     std::vector{static_cast<int64_t>(count)});
}

struct Loaded {
  BufferPtr operator()(std::vector<Buffer*> arguments, const RunOptions& options = {}) const {
    std::vector<std::shared_ptr<Storage>> outputs(1);
    const EventPtr done = program->Run(arguments, options, outputs);
    return std::make_unique<Buffer>(*device, type, Contents{outputs[0], done});
  }

  Device* device;
  std::shared_ptr<const ArrayType> type;
  std::shared_ptr<LoadedProgram> program;
};

struct Machine {
  Device& device(size_t i = 0) const { return *client.devices()[i]; }

  BufferPtr Put(const Integers& values, size_t i = 0) const {
    const auto type = VectorType(values.size());
    return std::make_unique<Buffer>(
        device(i), type,
        CopyFromHost(device(i), *type, values.data(), {}, HostLifetime::kCall).contents);
  }

  Loaded Load(const Bytes& bytes) {
    const auto executable = client.compiler().Compile(bytes, "target");
    return {&device(), executable->program.outputs[0].type,
            std::make_shared<LoadedProgram>(executable, device(), host)};
  }

  const TenonDriver& driver = *TenonGetDriver();
  EchoHost host;
  Client client{"fake", driver, 2, host};
};

Integers Get(const BufferPtr& buffer) {
  Integers values(buffer->type().bytes() / 4);
  Await(CopyToHost(*buffer, values.data(), {}));
  return values;
}

void On(uint32_t flags, const std::function<void(Machine&)>& test) {
  FakeSetFlags(flags);
  {
    Machine machine;
    test(machine);
  }
  FakeSetFlags(0);
  CHECK(FakeLiveObjects() == 0);
  CHECK(FakePinnedBytes() == 0);
}

void OnGpu(const std::function<void(Machine&)>& test) { On(0, test); }

void OnEveryKind(const std::function<void(Machine&)>& test) {
  for (uint32_t flags = 0; flags < 4; ++flags) On(flags, test);
}

Bytes DoubleInPlace() {
  ProgramWriter writer;
  const size_t x = writer.Return(writer.Parameter(2, /*donated=*/true));
  return writer.Write({Add(2, x, x, x)});
}

// Doubles its argument into the arena, passes that through the handler "f", and adds the two.
Bytes CallsHandler() {
  ProgramWriter writer;
  const size_t x = writer.Parameter(1);
  const size_t twice = writer.Temporary(1);
  const size_t result = writer.Temporary(1);
  return writer.Write({Add(1, x, x, twice), CallStep("f", 1, twice, result),
                       Add(1, twice, result, writer.Output(1))});
}

int32_t& Element(const ffi::Buffers& buffers) {
  return *static_cast<int32_t*>(buffers.items[0]->data);
}

TEST_CASE("loops, branches and constants") {
  OnEveryKind([](Machine& machine) {
    ProgramWriter writer;
    const size_t limit = writer.Parameter(1);
    const size_t selector = writer.Parameter(1);
    const size_t one = writer.Constant({1});
    const size_t thousand = writer.Constant({1000});
    const size_t x = writer.Temporary(1);
    const size_t more = writer.Temporary(1);
    const size_t out = writer.Output(1);
    const Loaded run = machine.Load(writer.Write({
        CopyStep(one, x),
        WhileStep(Less(x, limit, more), more, {Add(1, x, x, x)}),
        RepeatStep(3, {Add(1, x, one, x)}),
        RepeatStep(0, {FailStep()}),
        BranchStep(selector, CopyStep(x, out), Add(1, x, thousand, out)),
    }));
    const auto answer = [&](int32_t a, int32_t b) {
      return Get(run({machine.Put({a}).get(), machine.Put({b}).get()}))[0];
    };
    CHECK(answer(100, 0) == 131);
    CHECK(answer(0, 0) == 4);
    CHECK(answer(100, 1) == 1131);
    CHECK(answer(100, 7) == 1131);
    CHECK(answer(100, -1) == 1131);
  });
}

TEST_CASE("submitting does not wait and work keeps what it uses") {
  OnGpu([](Machine& machine) {
    BufferPtr x;
    {
      const Loaded quadruple = machine.Load(Quadruple(2));
      const Loaded twice = machine.Load(DoubleInPlace());
      FakePause(true);
      x = quadruple({quadruple({machine.Put({1, 2}).get()}).get()});
      std::byte* const address = x->Address();
      x = twice({x.get()});
      CHECK(x->Address() == address);
    }
    CHECK(!x->ready()->IsComplete());
    FakePause(false);
    CHECK(Get(x) == Integers{32, 64});
  });
}

TEST_CASE("donation reuses memory only if no one else sees it") {
  OnEveryKind([](Machine& machine) {
    const Loaded twice = machine.Load(DoubleInPlace());
    BufferPtr x = machine.Put({1, 2});
    std::byte* const address = x->Address();

    const std::vector<int64_t> keep = {0};
    CHECK(Get(twice({x.get()}, {.keep_arguments = keep})) == Integers{2, 4});
    x->AddExternalReference();
    CHECK(Get(twice({x.get()})) == Integers{2, 4});
    x->DropExternalReference();
    CHECK(Get(x) == Integers{1, 2});

    const BufferPtr y = twice({x.get()});
    CHECK(y->Address() == address);
    CHECK(x->IsDeleted());
    CHECK_FAILS(kInvalidArgument, "deleted or donated", twice({x.get()}));

    const ReadHold reader = y->Read();
    const BufferPtr z = twice({y.get()});
    CHECK(z->Address() != address);
    CHECK(Get(z) == Integers{4, 8});

    bool released = false;
    Buffer view(
        machine.device(), VectorType(2),
        ViewDeviceMemory(machine.device(), z->type(), z->Address(), {}, [&] { released = true; }));
    CHECK(Get(twice({&view})) == Integers{8, 16});
    CHECK(released);
    CHECK(Get(z) == Integers{4, 8});
  });
}

TEST_CASE("wrong arguments donate nothing") {
  OnGpu([](Machine& machine) {
    ProgramWriter writer;
    const size_t a = writer.Return(writer.Parameter(1, /*donated=*/true));
    const size_t b = writer.Parameter(1, /*donated=*/true);
    const Loaded run = machine.Load(writer.Write({Add(1, b, writer.Parameter(1), a)}));
    const BufferPtr x = machine.Put({1});
    const BufferPtr y = machine.Put({2});
    const BufferPtr deleted = machine.Put({3});
    deleted->Delete();
    const auto with = [&](Buffer* last) { run({x.get(), y.get(), last}); };
    CHECK_FAILS(kInvalidArgument, "supplied 1 arguments", run({x.get()}));
    CHECK_FAILS(kInvalidArgument, "twice", run({x.get(), x.get(), y.get()}));
    CHECK_FAILS(kInvalidArgument, "use and donate", with(x.get()));
    CHECK_FAILS(kInvalidArgument, "int32[2], but", with(machine.Put({1, 2}).get()));
    CHECK_FAILS(kInvalidArgument, "not on device 0", with(machine.Put({1}, 1).get()));
    CHECK_FAILS(kInvalidArgument, "deleted", with(deleted.get()));
    CHECK_FAILS(kInvalidArgument, "null", with(nullptr));
    CHECK(Get(x)[0] == 1);
    CHECK(Get(y)[0] == 2);
  });
}

TEST_CASE("a failure reaches only what depends on it") {
  OnGpu([](Machine& machine) {
    ProgramWriter writer;
    writer.Output(1);
    const Loaded quadruple = machine.Load(Quadruple(1));
    const BufferPtr bad = machine.Load(writer.Write({FailStep()}))({});
    CHECK_FAILS(kInternal, "fake kernel failed", Get(quadruple({bad.get()})));
    CHECK(Get(quadruple({machine.Put({1}).get()}))[0] == 4);
  });
}

TEST_CASE("the host never acts on the result of failed work") {
  OnGpu([](Machine& machine) {
    static int calls = 0;
    machine.host.handlers["f"].execute = [](ffi::CallFrame*) -> ffi::Status {
      ++calls;
      return nullptr;
    };
    ProgramWriter failing;
    failing.Output(1);
    const BufferPtr bad = machine.Load(failing.Write({FailStep()}))({});
    CHECK_FAILS(kInternal, "fake kernel failed", machine.Load(CallsHandler())({bad.get()}));
    CHECK(calls == 0);

    // The fake device's fresh memory is negative, so this would never end.
    ProgramWriter writer;
    const size_t more = writer.Output(1);
    const Loaded loop = machine.Load(
        writer.Write({WhileStep(Less(writer.Parameter(1), writer.Constant({0}), more), more, {})}));
    CHECK_FAILS(kInternal, "fake kernel failed", loop({bad.get()}));
  });
}

TEST_CASE("a lost device fails all work and leaks nothing") {
  OnGpu([](Machine& machine) {
    const Loaded quadruple = machine.Load(Quadruple(1));
    FakePause(true);
    const BufferPtr x = quadruple({machine.Put({1}).get()});
    FakeLose(true);
    FakePause(false);
    CHECK_FAILS(kUnavailable, "lost", Await(x->ready()));
    CHECK_FAILS(kUnavailable, "lost", Get(x));
    CHECK_FAILS(kUnavailable, "lost", quadruple({x.get()}));
    CHECK_FAILS(kUnavailable, "lost", machine.Put({1}));
    FakeLose(false);
  });
}

Bytes CountTo(uint64_t count, const Bytes& first_step = RepeatStep(0, {})) {
  ProgramWriter writer;
  const size_t x = writer.Output(1);
  return writer.Write({first_step, CopyStep(writer.Constant({0}), x),
                       RepeatStep(count, {Add(1, x, writer.Constant({1}), x)})});
}

// The launches that a paused device has been given once no more arrive.
int LaunchesOnceStalled(int at_least) {
  int seen = -1;
  while (seen < at_least || seen != FakeLaunches()) {
    seen = FakeLaunches();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return seen;
}

TEST_CASE("a counted loop stays thousands of steps ahead and no more") {
  OnGpu([](Machine& machine) {
    const Loaded brief = machine.Load(CountTo(4000));
    const Loaded endless = machine.Load(CountTo(uint64_t{1} << 60U));
    FakePause(true);
    const BufferPtr x = brief({});

    const int before = FakeLaunches();
    int32_t stop = 0;
    std::jthread caller(
        [&] { CHECK_FAILS(kCancelled, "interrupted", endless({}, {.stop = &stop})); });
    CHECK(LaunchesOnceStalled(before + 4000) < before + 6000);
    __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
    caller.join();  // though the device has done nothing
    FakePause(false);
    CHECK(Get(x)[0] == 4000);
    CHECK(Get(machine.Load(CountTo(12000))({}))[0] == 12000);
    for (const uint64_t count : {2000, 12000}) {
      CHECK_FAILS(kInternal, "fake kernel failed",
                  Get(machine.Load(CountTo(count, FailStep()))({})));
    }
  });
}

TEST_CASE("calls run only so far ahead of the device") {
  OnGpu([](Machine& machine) {
    const Loaded run = machine.Load(CountTo(1));
    FakePause(true);
    const int before = FakeLaunches();
    const std::jthread caller([&] {
      for (int i = 0; i < 200; ++i) run({});
    });
    CHECK(LaunchesOnceStalled(before + 64) < before + 70);
    FakePause(false);
  });
}

TEST_CASE("a while may do all its work in its condition") {
  OnEveryKind([](Machine& machine) {
    ProgramWriter writer;
    const size_t x = writer.Temporary(1);
    const size_t more = writer.Temporary(1);
    const size_t one = writer.Constant({1});
    const Bytes step = RepeatStep(1, {Add(1, x, x, x), Less(x, writer.Constant({100}), more)});
    const Loaded run = machine.Load(
        writer.Write({CopyStep(one, x), WhileStep(step, more, {}), CopyStep(x, writer.Output(1))}));
    CHECK(Get(run({}))[0] == 128);
  });
}

TEST_CASE("empty arrays need no device memory") {
  OnEveryKind([](Machine& machine) {
    const int before = FakeAllocations();
    ProgramWriter writer;
    const size_t x = writer.Parameter(0);
    const size_t t = writer.Temporary(1);
    const Loaded run =
        machine.Load(writer.Write({LaunchStep(0, 1, {t, t, t, x, writer.Output(0)})}));
    CHECK(Get(run({machine.Put({}).get()})).empty());
    CHECK(FakeAllocations() == before + 1);  // the arena
  });
}

TEST_CASE("device memory is reused only after its work and given back when short") {
  OnGpu([](Machine& machine) {
    const Loaded run = machine.Load(Quadruple(100));
    const BufferPtr x = machine.Put(Integers(100, 1));
    Get(run({x.get()}));
    const int before = FakeAllocations();
    for (int i = 0; i < 10; ++i) CHECK(Get(run({x.get()}))[0] == 4);
    CHECK(FakeAllocations() == before);

    FakePause(true);
    const std::byte* const pending = run({x.get()})->Address();
    CHECK(machine.device().Allocate(400)->data() != pending);
    FakePause(false);

    for (size_t size = 1000; size < 2000; ++size) machine.device().Allocate(size);
    CHECK(FakeLiveObjects() < 200);  // a quarter of the device
    CHECK(machine.device().Allocate(kFakeMemoryBytes - 400)->data() != nullptr);
  });
}

TEST_CASE("arrays move to and from the host's memory") {
  OnEveryKind([](Machine& machine) {
    const BufferPtr x = machine.Put({1, 2});
    const auto away =
        std::make_unique<Buffer>(HostMemory(), VectorType(2), CopyToDevice(*x, HostMemory()));
    Device& device = machine.device();
    const auto back = std::make_unique<Buffer>(device, VectorType(2), CopyToDevice(*away, device));
    CHECK(Get(away) == Integers{1, 2});
    CHECK(Get(back) == Integers{1, 2});
  });
}

TEST_CASE("copies between devices") {
  OnEveryKind([](Machine& machine) {
    const BufferPtr x = machine.Load(Quadruple(2))({machine.Put({1, 2}).get()});
    for (size_t i = 0; i < 2; ++i) {
      Device& device = machine.device(i);
      const auto copy = std::make_unique<Buffer>(device, VectorType(2), CopyToDevice(*x, device));
      CHECK(copy->Address() != x->Address());
      CHECK(Get(copy) == Integers{4, 8});
    }
    int32_t second = 0;
    Await(CopyBytesToHost(*x, &second, 4, 4));
    CHECK(second == 8);
    CHECK_FAILS(kInvalidArgument, "offset 5", CopyBytesToHost(*x, &second, 5, 4));
  });
}

TEST_CASE("a strided array arrives row-major") {
  OnEveryKind([](Machine& machine) {
    const Integers values = {1, 2};
    const auto type = VectorType(2);
    const Upload reversed = CopyFromHost(machine.device(), *type, &values[1],
                                         std::vector<int64_t>{-4}, HostLifetime::kCall);
    CHECK(Get(std::make_unique<Buffer>(machine.device(), type, reversed.contents)) ==
          Integers{2, 1});
  });
}

TEST_CASE("host memory that cannot be shared is free at once") {
  OnGpu([](Machine& machine) {
    Integers values = {1, 2};
    const auto type = VectorType(2);
    FakePause(true);
    const Upload upload =
        CopyFromHost(machine.device(), *type, values.data(), {}, HostLifetime::kBuffer);
    values[0] = 7;
    FakePause(false);
    CHECK(Get(std::make_unique<Buffer>(machine.device(), type, upload.contents)) == Integers{1, 2});
  });
}

// Fills two large staging blocks and a small one.
Integers ManyChunks() {
  Integers values((StagingPool::kLargeBlockBytes / 2) + 5);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

// With plenty of pinned memory, with one block of it, and with none.
void WithEachPinnedLimit(const std::function<void(Machine&)>& test) {
  for (const size_t limit : {SIZE_MAX, StagingPool::kLargeBlockBytes, size_t{0}}) {
    FakeSetLimits(size_t{64} << 20U, limit);
    OnGpu(test);
  }
  FakeSetLimits(kFakeMemoryBytes, SIZE_MAX);
}

// In these tests, waiting for the kernel that is held would never end.
TEST_CASE("uploads of any size do not wait for kernels") {
  WithEachPinnedLimit([](Machine& machine) {
    FakeHoldKernels(true);
    const BufferPtr queued = machine.Load(CountTo(1))({});
    Integers values = ManyChunks();
    const BufferPtr x = machine.Put(values);
    std::ranges::fill(values, -1);
    const BufferPtr y = machine.Load(Quadruple(2))({machine.Put({1, 2}).get()});
    const BufferPtr with_constants = machine.Load(CountTo(3))({});
    CHECK(!queued->ready()->IsComplete());
    FakeHoldKernels(false);
    CHECK(Get(x) == ManyChunks());
    CHECK(Get(y) == Integers{4, 8});
    CHECK(Get(with_constants)[0] == 3);
  });
}

TEST_CASE("a call does not wait for kernels however many uploads precede it") {
  WithEachPinnedLimit([](Machine& machine) {
    const Loaded quadruple = machine.Load(Quadruple(1));
    FakeHoldKernels(true);
    BufferPtr x = quadruple({machine.Put({1}).get()});
    for (int32_t i = 0; i <= 100; ++i) x = machine.Put({i});
    const BufferPtr y = quadruple({x.get()});
    FakeHoldKernels(false);
    CHECK(Get(y)[0] == 400);
  });
}

TEST_CASE("uploads behind a kernel leave staging memory for a read-back") {
  OnGpu([](Machine& machine) {
    FakeHoldKernels(true);
    const BufferPtr x = machine.Load(CountTo(1))({});
    std::vector<BufferPtr> uploads;
    for (int32_t i = 0; i < 300; ++i) uploads.push_back(machine.Put({i}));
    int32_t seen = 0;
    const EventPtr read = CopyToHost(*x, &seen, {});
    FakeHoldKernels(false);
    Await(read);
    CHECK(seen == 1);
    for (int32_t i = 0; i < 300; ++i) CHECK(Get(uploads[i])[0] == i);
  });
}

TEST_CASE("a full pool waits for its oldest upload before reusing the block") {
  // The device starts only once the caller waits for an event.
  static std::atomic<std::thread::id> caller = std::this_thread::get_id();
  TenonDriver driver = *TenonGetDriver();
  driver.event_wait = [](TenonEvent* event) {
    if (std::this_thread::get_id() == caller) FakePause(false);
    return TenonGetDriver()->event_wait(event);
  };
  Machine machine{driver};
  const Loaded count = machine.Load(CountTo(1));
  FakePause(true);
  FakeHoldKernels(true);
  const BufferPtr x = count({});
  constexpr int32_t kBlocks = StagingPool::kMaxBlocksOfEachSize;
  std::vector<BufferPtr> uploads;
  for (int32_t i = 0; i < kBlocks; ++i) uploads.push_back(machine.Put({i}));
  const BufferPtr extra = machine.Put({-1});
  int32_t seen = 0;
  const EventPtr read = CopyToHost(*x, &seen, {});
  FakeHoldKernels(false);
  Await(read);
  CHECK(seen == 1);
  CHECK(Get(extra)[0] == -1);
  for (int32_t i = 0; i < kBlocks; ++i) CHECK(Get(uploads[i])[0] == i);
}

TEST_CASE("a read-back is queued ahead of a later donation") {
  OnGpu([](Machine& machine) {
    const Loaded twice = machine.Load(DoubleInPlace());
    FakeHoldKernels(true);
    const BufferPtr x = twice({machine.Put({1, 2}).get()});
    Integers seen(2);
    const EventPtr read = CopyToHost(*x, seen.data(), {});
    const BufferPtr y = twice({x.get()});
    FakeHoldKernels(false);
    Await(read);
    CHECK(seen == Integers{2, 4});
    CHECK(Get(y) == Integers{4, 8});
  });
}

TEST_CASE("no copy waits for a kernel under the stream's lock") {
  // The kernel goes on only once the caller waits for an event, which it does without the lock.
  static std::atomic<std::thread::id> caller;
  TenonDriver driver = *TenonGetDriver();
  driver.event_wait = [](TenonEvent* event) {
    if (std::this_thread::get_id() == caller) FakeHoldKernels(false);
    return TenonGetDriver()->event_wait(event);
  };
  for (const size_t limit : {SIZE_MAX, size_t{0}}) {
    FakeSetLimits(kFakeMemoryBytes, limit);
    Machine machine{driver};
    machine.host.handlers["f"].execute = [](ffi::CallFrame* frame) -> ffi::Status {
      Element(frame->results) = Element(frame->operands);
      return nullptr;
    };
    ProgramWriter writer;
    const size_t x = writer.Parameter(1);
    const size_t out = writer.Output(1);
    const Bytes branches =
        writer.Write({Add(1, x, x, out), BranchStep(out, FailStep(), Add(1, out, out, out))});
    for (const Bytes& program : {CallsHandler(), branches}) {
      const Loaded run = machine.Load(program);
      const BufferPtr one = machine.Put({1});
      Await(one->ready());
      caller = std::this_thread::get_id();
      FakeHoldKernels(true);
      CHECK(Get(run({one.get()}))[0] == 4);
    }
  }
  FakeSetLimits(kFakeMemoryBytes, SIZE_MAX);
}

TEST_CASE("staging memory is bounded and reused") {
  OnGpu([](Machine& machine) {
    for (int32_t i = 0; i < 20; ++i) CHECK(Get(machine.Put({i}))[0] == i);
    CHECK(FakePinnedBytes() <= 2 * StagingPool::kSmallBlockBytes);

    StagedChunks all;
    for (size_t i = 0; i < StagingPool::kMaxBlocksOfEachSize; ++i) {
      CHECK(all.emplace_back(machine.device().hardware(), 1).capacity() > 0);
    }
    CHECK(Get(machine.Put({7}))[0] == 7);
    CHECK(FakePinnedBytes() == all.size() * StagingPool::kSmallBlockBytes);
  });
}

TEST_CASE("a driver with a shorter table needs no pinned memory and no second stream") {
  TenonDriver older = *TenonGetDriver();
  older.struct_size = offsetof(TenonDriver, allocate_pinned);
  older.stream_wait = [](TenonStream*, TenonEvent*) { return TENON_UNIMPLEMENTED; };
  FakeSetLimits(size_t{64} << 20U, SIZE_MAX);
  const Machine machine{older};
  FakeSetLimits(kFakeMemoryBytes, SIZE_MAX);
  CHECK(Get(machine.Put(ManyChunks())) == ManyChunks());
  CHECK(FakePinnedBytes() == 0);
}

TEST_CASE("allocating waits for a free only if it needs that memory") {
  OnGpu([](Machine& machine) {
    Device& device = machine.device();
    FakeHoldReleases(true);
    const std::jthread freeing([&] { device.Allocate(kFakeMemoryBytes / 2); });  // too big to keep
    while (FakeHeldReleases() == 0) std::this_thread::yield();
    device.Allocate(100);
    const std::jthread later([] { FakeHoldReleases(false); });
    CHECK(device.Allocate(kFakeMemoryBytes)->data() != nullptr);
  });
}

TEST_CASE("a run allocates only its outputs") {
  OnEveryKind([](Machine& machine) {
    const Loaded run = machine.Load(Quadruple(100));
    const BufferPtr x = machine.Put(Integers(100, 1));
    run({x.get()});
    const size_t before = machine.device().hardware()->stats().allocations;
    for (int i = 0; i < 10; ++i) run({x.get()});
    CHECK(machine.device().hardware()->stats().allocations == before + 10);
    machine.Load(Quadruple(100));
    CHECK(machine.host.compiles == 1);
  });
}

TEST_CASE("idle arenas are bounded and give way to buffers") {
  OnEveryKind([](Machine& machine) {
    Device& device = machine.device();
    {
      std::vector<std::unique_ptr<Device::Lease>> leases;
      for (size_t i = 0; i < device.max_idle_arenas() + 3; ++i) {
        leases.push_back(std::make_unique<Device::Lease>(device, 64));
      }
    }
    CHECK(device.hardware()->stats().bytes_in_use == 64 * device.max_idle_arenas());
    const auto all = device.Allocate(kFakeMemoryBytes);
    CHECK_FAILS(kResourceExhausted, "full", device.Allocate(1));
    CHECK_FAILS(kResourceExhausted, "Out of memory", device.Allocate(kFakeMemoryBytes + 1));
  });
}

// Returns what the last tick does.
bool Tick(uint64_t ticks, const std::function<void()>& before_each = [] {}) {
  bool more = true;
  for (uint64_t i = 0; i < ticks; ++i) {
    before_each();
    more = IdleMemory::Shared().Tick();
  }
  return more;
}

TEST_CASE("idle memory outlasts a pause and then all goes back") {
  OnEveryKind([](Machine& machine) {
    Device& device = machine.device();
    Device::Lease(device, 0).stream();
    const int bare = FakeLiveObjects();
    const auto step = [&] {
      const Device::Lease lease(device, 4096);
      if (!device.has_host_memory()) device.Allocate(1000);
      const StagedChunk chunk(device.hardware(), 1);
    };
    step();
    const int allocations = FakeAllocations();
    for (int i = 0; i < 10; ++i) {
      CHECK(Tick(IdleMemory::kMaxQuietTicks));
      step();
    }
    CHECK(FakeAllocations() == allocations);
    CHECK(FakePinnedBytes() > 0);
    Tick(IdleMemory::kMaxQuietTicks + 1);
    CHECK(FakeLiveObjects() == bare);
    CHECK(FakePinnedBytes() == 0);
    CHECK(!Tick(IdleMemory::kMaxQuietTicks + 1));
  });
}

TEST_CASE("a busy device gives back only what it no longer uses") {
  On(TENON_DEVICE_SYNCHRONOUS, [](Machine& machine) {
    Device& device = machine.device();
    const auto small_step = [&] {
      const Device::Lease lease(device, 64);
      device.Allocate(100);
      Tick(1);
    };
    small_step();
    const int needed = FakeLiveObjects();
    device.Allocate(1000);
    Device::Lease(device, 4096).stream();
    for (uint64_t i = 0; i < 2 * IdleMemory::kMaxIdleEpochs + 4; ++i) small_step();
    CHECK(device.hardware()->stats().bytes_in_use == 64);
    CHECK(FakeLiveObjects() == needed);
    const int allocations = FakeAllocations();
    for (uint64_t i = 0; i < 2 * IdleMemory::kMaxIdleEpochs; ++i) small_step();
    CHECK(FakeAllocations() == allocations);
  });
}

TEST_CASE("a slow step keeps the memory of the next") {
  On(TENON_DEVICE_SYNCHRONOUS, [](Machine& machine) {
    machine.device().Allocate(1000);
    const Device::Lease running(machine.device());
    const int objects = FakeLiveObjects();
    CHECK(Tick(4 * IdleMemory::kMaxIdleEpochs));
    CHECK(FakeLiveObjects() == objects);
    Tick(IdleMemory::kTicksPerEpochInLongRun * IdleMemory::kMaxIdleEpochs);
    CHECK(FakeLiveObjects() == objects - 1);
  });
  OnGpu([](Machine& machine) {
    const Loaded run = machine.Load(Quadruple(100));
    const BufferPtr x = machine.Put(Integers(100, 1));
    Await(x->ready());  // so that the next copy, not a tick, frees the upload's event
    Get(run({x.get()}));
    FakePause(true);
    const BufferPtr queued = run({x.get()});
    machine.device().Allocate(1000);
    const int objects = FakeLiveObjects();
    CHECK(Tick(1000));
    CHECK(FakeLiveObjects() == objects);
    FakePause(false);
  });
}

TEST_CASE("idle memory goes back by itself and its thread then ends") {
  IdleMemory& idle = IdleMemory::Shared();
  idle.SetPeriod(std::chrono::milliseconds(1));
  const auto wait = [&] {
    while (!idle.is_asleep()) std::this_thread::yield();
  };
  OnEveryKind([&](Machine& machine) {
    const Loaded run = machine.Load(Quadruple(100));
    const size_t constants = machine.device().hardware()->stats().bytes_in_use;
    for (int round = 0; round < 3; ++round) {
      for (int i = 0; i < 200; ++i)
        CHECK(Get(run({machine.Put(Integers(100, i)).get()}))[0] == 4 * i);
      wait();
      CHECK(machine.device().hardware()->stats().bytes_in_use == constants);
    }
  });
  wait();
  idle.SetPeriod({});
}

TEST_CASE("threads never share an arena") {
  OnEveryKind([](Machine& machine) {
    const Loaded run = machine.Load(Quadruple(64));
    std::vector<std::jthread> threads;
    for (int32_t id = 0; id < 8; ++id) {
      threads.emplace_back([&, id] {
        for (int32_t i = 0; i < 50; ++i) {
          const int32_t value = (100 * i) + id;
          CHECK(Get(run({machine.Put(Integers(64, value)).get()})) == Integers(64, 4 * value));
        }
      });
    }
  });
}

TEST_CASE("a handler may run the program that called it") {
  OnEveryKind([](Machine& machine) {
    static std::function<int32_t(int32_t)> call;
    machine.host.handlers["f"].execute = [](ffi::CallFrame* frame) -> ffi::Status {
      const int32_t x = Element(frame->operands) / 2;
      if (x < 0) return new Error(Code::kNotFound, "negative");
      Element(frame->results) = x == 0 ? 0 : call(x - 1);
      return nullptr;
    };
    const Loaded run = machine.Load(CallsHandler());
    call = [&](int32_t x) { return Get(run({machine.Put({x}).get()}))[0]; };
    CHECK_FAILS(kNotFound, "negative", call(-1));
    const auto depth = static_cast<int32_t>(machine.device().max_idle_arenas()) + 3;
    CHECK(call(depth) == depth * (depth + 1));
  });
}

TEST_CASE("a handler may finish on the pool") {
  OnEveryKind([](Machine& machine) {
    CHECK_FAILS(kNotFound, "No handler f", machine.Load(CallsHandler()));
    machine.host.handlers["f"].execute = [](ffi::CallFrame* frame) -> ffi::Status {
      ffi::FutureArgs created{};
      frame->api->future_create(&created);
      frame->future = created.future;
      ffi::ScheduleArgs task{.data = frame};
      task.task = [](void* data) {
        const auto& pending = *static_cast<ffi::CallFrame*>(data);
        Element(pending.results) = 5;
        ffi::FutureArgs done{.future = pending.future};
        pending.api->future_set_available(&done);
      };
      return frame->api->pool_schedule(&task);
    };
    CHECK(Get(machine.Load(CallsHandler())({machine.Put({1}).get()}))[0] == 7);
  });
}

TEST_CASE("the stop flag ends an endless loop") {
  OnEveryKind([](Machine& machine) {
    ProgramWriter writer;
    const size_t more = writer.Output(1);
    const Loaded run = machine.Load(writer.Write(
        {WhileStep(Less(writer.Constant({0}), writer.Constant({1}), more), more, {})}));
    int32_t stop = 0;
    const std::jthread user([&] { __atomic_store_n(&stop, 1, __ATOMIC_RELAXED); });
    CHECK_FAILS(kCancelled, "interrupted", run({}, {.stop = &stop}));
  });
}

TEST_CASE("recordings open and close while programs run") {
  Machine machine;
  const Loaded quadruple = machine.Load(Quadruple(1));
  const BufferPtr x = machine.Put({1});
  Recording whole;
  std::vector<std::jthread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      for (int run = 0; run < 20; ++run) {
        const Recording brief;
        CHECK(Get(quadruple({x.get()})) == Integers{4});
      }
    });
  }
  threads.clear();
  const auto runs = whole.Finish();
  CHECK(runs.size() == 80);
  CHECK(!Recording::AnyOpen());
  for (const auto& run : runs) {
    CHECK(run->totals.size() == 2);
    CHECK(run->totals[1].count == 1);
    CHECK(run->spans.size() == 2);
    CHECK(run->spans[0].end <= run->spans[1].start);
  }
}

TEST_CASE("a signal stops the run and reaches the old handler") {
  static volatile std::sig_atomic_t handled = 0;
  std::signal(SIGINT, [](int) { handled = 1; });
  Machine machine;
  const Loaded quadruple = machine.Load(Quadruple(1));
  const BufferPtr x = machine.Put({1});
  {
    const InterruptScope scope(machine.host);
    std::raise(SIGINT);
    CHECK(handled == 1);
    CHECK_FAILS(kCancelled, "interrupted", quadruple({x.get()}, {.stop = scope.flag()}));
    std::jthread([&] { CHECK(InterruptScope(machine.host).flag() == nullptr); });
  }
  const InterruptScope later(machine.host);
  CHECK(Get(quadruple({x.get()}, {.stop = later.flag()})) == Integers{4});
  std::signal(SIGINT, SIG_DFL);
}

TEST_CASE("an asynchronous device refuses a forked child") {
  const Machine machine;
  if (fork() == 0) {
    const auto lease = [&] { Device::Lease(machine.device()); };
    _exit(FailsWith(Code::kFailedPrecondition, "forked", lease) ? 0 : 1);
  }
  int status = -1;
  wait(&status);
  CHECK(status == 0);
}

}  // namespace
}  // namespace tenon::testing
