// The stand-in librccl's transport. A message is a file in the folder that the group's id names, so
// members may be in any process of this machine.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "../standin.h"

namespace standin::rccl {

// The bytes of an ncclDataType_t.
size_t SizeOf(int type);

struct Transfer {
  int peer;
  const char* address;  // on the device
  size_t bytes;
};

// One member's part in a collective, or in a group of sends and receives.
struct Exchange {
  std::string signature;  // the same at both ends of each transfer
  Stream* stream = nullptr;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  int summed_type = -1;  // if what is received is added up
};

// All calls need the lock of `Call`.
class Mailbox {
 public:
  Mailbox(std::filesystem::path folder, int rank) : folder_(std::move(folder)), rank_(rank) {}

  // Runs what the stream holds, and sends.
  void Send(const Exchange& exchange);
  // Returns false until all has come. Then it queues the writes, which happen as late as they may.
  bool Receive(const Exchange& exchange);
  bool HasUnread() const;

 private:
  std::filesystem::path Letter(int from, int to, uint64_t number) const;

  std::filesystem::path folder_;
  int rank_;
  std::map<int, uint64_t> sent_;
  std::map<int, uint64_t> received_;
};

}  // namespace standin::rccl
