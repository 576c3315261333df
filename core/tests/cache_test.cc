#include <doctest/doctest.h>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "fails_with.h"
#include "programs.h"
#include "runtime/compiler.h"

namespace tenon::testing {
namespace {

struct TemporaryCache {
  static std::string NewFolder() {
    std::string path = std::filesystem::temp_directory_path() / "tenon-cache-XXXXXX";
    CHECK(mkdtemp(path.data()) != nullptr);
    return path;
  }
  ~TemporaryCache() { std::filesystem::remove_all(disk.settings().folder); }

  DiskCache disk{{.folder = NewFolder(), .capacity = 64 << 10}};
};

TEST_CASE("each part of the key counts") {
  TemporaryCache cache;
  EchoHost host;
  const auto compiles = [&](const char* backend, size_t size, const char* target) {
    const int before = host.compiles;
    Compiler(backend, host, &cache.disk).Compile(Quadruple(size), target);
    return host.compiles > before;
  };
  CHECK(compiles("a", 1, "t"));
  CHECK(!compiles("a", 1, "t"));
  CHECK(compiles("b", 1, "t"));
  CHECK(compiles("a", 2, "t"));
  CHECK(compiles("a", 1, "u"));
  host.version = "2";
  CHECK(compiles("a", 1, "t"));
}

TEST_CASE("an entry that is no program is replaced") {
  TemporaryCache cache;
  EchoHost host;
  const std::string key = Compiler("a", host, nullptr).Compile(Quadruple(1), "t")->key;
  cache.disk.Store(key, "rubbish");
  Compiler("a", host, &cache.disk).Compile(Quadruple(1), "t");
  CHECK(cache.disk.Find(key) == Quadruple(1));
}

TEST_CASE("threads share a compiler and a full disk") {
  TemporaryCache cache;
  EchoHost host;
  Compiler shared("a", host, &cache.disk);
  std::vector<std::jthread> threads;
  for (size_t i = 0; i < 4; ++i) {
    threads.emplace_back([&, i] {
      Compiler own("a", host, &cache.disk);
      for (size_t size = 1; size < 40; ++size) {
        const Bytes source = Quadruple(size + i);
        CHECK(shared.Compile(source, "t")->program.encoded == source);
        CHECK(own.Compile(source, "t")->program.encoded == source);
      }
    });
  }
}

TEST_CASE("a saved program is used only where it was made") {
  const Bytes source = Quadruple(1);
  const Bytes program = Quadruple(2);
  const std::string bytes = WriteSaved({source, "", "a", "1", "t", program});
  EchoHost host;
  const auto restored = [&](const char* backend, const char* target) {
    return Bytes(
        Compiler(backend, host, nullptr).Restore(ReadSaved(bytes), target)->program.encoded);
  };
  CHECK(restored("a", "t") == program);
  CHECK(host.compiles == 0);
  CHECK(restored("b", "t") == source);
  CHECK(restored("a", "u") == source);
  host.version = "2";
  CHECK(restored("a", "t") == source);
}

TEST_CASE("every change to a saved file is noticed") {
  const std::string bytes = WriteSaved({"source", "", "a", "1", "t", "program"});
  const auto refused = [](const std::string& damaged) {
    try {
      ReadSaved(damaged);
      return false;
    } catch (const Error&) {
      return true;
    }
  };
  CHECK(!refused(bytes));
  CHECK(refused(bytes + '\0'));
  for (size_t at = 0; at < bytes.size(); ++at) {
    std::string flipped = bytes;
    flipped[at] ^= 1;
    CHECK(refused(flipped));
    CHECK(refused(bytes.substr(0, at)));
  }
  CHECK_FAILS(kFailedPrecondition, "version 2", ReadSaved("TENONEXE" + U32(2)));
}

}  // namespace
}  // namespace tenon::testing
