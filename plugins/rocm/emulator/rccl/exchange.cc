#include "exchange.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>

#include "../isa/address_space.h"

namespace standin::rccl {
namespace {

enum Type : int { kInt32 = 2, kUint32, kInt64, kUint64, kFloat32 = 7, kFloat64 };

char* BytesOf(const Transfer& transfer, int device) {
  if (transfer.bytes == 0) return nullptr;
  const auto address = reinterpret_cast<uint64_t>(transfer.address);
  const isa::AddressSpace& space = isa::AddressSpace::Get();
  if (!space.IsDeviceAddress(address)) throw isa::Fault("a collective is given a host pointer");
  const isa::Region* region = space.Find(address);
  if (region == nullptr || !region->Holds(address, transfer.bytes)) {
    throw isa::Fault("a collective goes past the end of an allocation");
  }
  if (region->device != device) throw isa::Fault("a collective is given another device's memory");
  return reinterpret_cast<char*>(region->At(address));
}

template <class T>
void AddAs(char* total, const std::string& term) {
  for (size_t at = 0; at < term.size(); at += sizeof(T)) {
    T x, y;
    std::memcpy(&x, total + at, sizeof x);
    std::memcpy(&y, &term[at], sizeof y);
    isa::Write<T>(total + at, x + y);
  }
}

void Add(int type, char* total, const std::string& term) {
  if (type == kInt32 || type == kUint32) return AddAs<uint32_t>(total, term);
  if (type == kInt64 || type == kUint64) return AddAs<uint64_t>(total, term);
  if (type == kFloat32) return AddAs<float>(total, term);
  if (type == kFloat64) return AddAs<double>(total, term);
  throw isa::Fault("the stand-in sums only 32-bit and 64-bit numbers");
}

}  // namespace

size_t SizeOf(int type) {
  constexpr std::array<size_t, 10> kSizes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  if (static_cast<size_t>(type) >= kSizes.size()) Misuse("a collective's type is unknown");
  return kSizes[type];
}

std::filesystem::path Mailbox::Letter(int from, int to, uint64_t number) const {
  return folder_ / (std::to_string(to) + "-" + std::to_string(from) + "-" + std::to_string(number));
}

void Mailbox::Send(const Exchange& exchange) {
  const int device = CurrentDevice();
  for (const Transfer& transfer : exchange.receives) BytesOf(transfer, device);
  if (exchange.stream != nullptr) FinishDevice(device);
  const std::filesystem::path draft = folder_ / ("draft-" + std::to_string(rank_));
  for (const Transfer& transfer : exchange.sends) {
    std::ofstream file(draft, std::ios::binary);
    file << exchange.signature << '\n';
    if (transfer.bytes > 0) file.write(BytesOf(transfer, device), std::streamsize(transfer.bytes));
    file.close();
    std::filesystem::rename(draft, Letter(rank_, transfer.peer, sent_[transfer.peer]++));
  }
}

bool Mailbox::Receive(const Exchange& exchange) {
  std::map<int, uint64_t> numbers = received_;
  std::vector<std::filesystem::path> letters;
  for (const Transfer& transfer : exchange.receives) {
    letters.push_back(Letter(transfer.peer, rank_, numbers[transfer.peer]++));
    if (!std::filesystem::exists(letters.back())) return false;
  }
  received_ = numbers;
  for (size_t i = 0; i < letters.size(); ++i) {
    const Transfer& transfer = exchange.receives[i];
    std::ifstream file(letters[i], std::ios::binary);
    std::string signature;
    std::getline(file, signature);
    std::string data(std::istreambuf_iterator<char>(file), {});
    std::filesystem::remove(letters[i]);
    if (signature != exchange.signature || data.size() != transfer.bytes) {
      Misuse("members disagree: " + exchange.signature + " of " + std::to_string(transfer.bytes) +
             " bytes meets " + signature + " of " + std::to_string(data.size()));
    }
    if (data.empty()) continue;
    const int type = i > 0 ? exchange.summed_type : -1;
    Enqueue(exchange.stream,
            [transfer, type, device = DeviceOf(exchange.stream), data = std::move(data)] {
              if (type >= 0) return Add(type, BytesOf(transfer, device), data);
              data.copy(BytesOf(transfer, device), data.size());
            });
  }
  return true;
}

bool Mailbox::HasUnread() const {
  const std::string prefix = std::to_string(rank_) + "-";
  return std::ranges::any_of(std::filesystem::directory_iterator(folder_), [&](const auto& entry) {
    return entry.path().filename().string().starts_with(prefix);
  });
}

}  // namespace standin::rccl
