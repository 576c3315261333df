// Pages for loaded modules.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <mutex>
#include <span>

namespace tenon::cpu {

// Modules share large regions, each with a half for code and a half for writable data. The whole
// code half is executable, used or not, except while a module is being written. The kernel so
// merges its pages into one mapping, and vm.max_map_count does not limit the number of modules.
class CodeMemory {
  struct Region;

 public:
  // Pages for code, and zeroed pages for data within reach of its 32-bit offsets.
  class Lease {
   public:
    Lease(CodeMemory& memory, size_t code_bytes, size_t data_bytes);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    // The code is writable until this call, and executable after it.
    void Seal();

    [[nodiscard]] std::byte* code() const { return code_.data(); }
    [[nodiscard]] std::byte* data() const { return data_.data(); }

   private:
    void Return();

    CodeMemory& memory_;
    std::list<Region>::iterator region_;
    std::span<std::byte> code_;
    std::span<std::byte> data_;
    bool sealed_ = false;
  };

  static constexpr size_t kMaxBytes = size_t{1} << 30;

  std::mutex& mutex() { return mutex_; }

 private:
  class FreeList {
   public:
    [[nodiscard]] bool Fits(size_t size) const;
    std::span<std::byte> Take(size_t size);
    void Give(std::span<std::byte> run);

   private:
    std::map<std::byte*, size_t> runs_;
  };

  struct Region {
    Region(size_t code_bytes, size_t data_bytes);
    ~Region();
    Region(const Region&) = delete;
    Region& operator=(const Region&) = delete;

    std::span<std::byte> mapping;
    FreeList code;
    FreeList data;
    size_t leases = 0;
  };

  std::mutex mutex_;
  std::list<Region> regions_;
};

}  // namespace tenon::cpu
