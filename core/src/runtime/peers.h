// The other processes of a job: moving bytes to and from them, and noticing when one is lost.
#ifndef TENON_RUNTIME_PEERS_H_
#define TENON_RUNTIME_PEERS_H_

#include <sys/types.h>

#include <array>
#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/event.h"
#include "runtime/mpi.h"

namespace tenon {

// What one thread sends and receives at once. Between two processes, each side must list the same
// sizes in the same order, on the same channel.
class Exchange {
 public:
  // `signature` stands for what is being done, and the two sides must agree on it.
  explicit Exchange(uint64_t signature) : signature_(signature) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() = default;

  struct Route {
    int process;
    int channel;
    auto operator<=>(const Route&) const = default;
  };
  void Send(Route to, std::byte* data, size_t size) { Add(LinkTo(to).sends, to, {data, size}); }
  void Receive(Route from, std::byte* data, size_t size) {
    Add(LinkTo(from).receives, from, {data, size});
  }

 private:
  friend class Peers;

  struct Queue {
    std::vector<Mpi::Message> messages;  // the signature first
    size_t started = 0;
    size_t done = 0;
    bool is_done() const { return done == messages.size(); }
  };
  struct Link {
    Queue sends;
    Queue receives;
    uint64_t signature = 0;  // as received
  };

  Link& LinkTo(Route route);
  static void Add(Queue& queue, Route route, std::span<std::byte> bytes);

  uint64_t signature_;
  std::map<Route, Link> links_;
};

// The first failure ends all traffic for good, in every process: a message that it cut short could
// otherwise reach a later collective, or memory that has been freed. Thread-safe.
class Peers {
 public:
  using Seconds = std::chrono::duration<double>;

  // Once in a process. `hosts` has a name for each process.
  static void Join(const std::string& library, int index, const std::vector<std::string>& hosts,
                   Seconds timeout);
  // Null until then.
  static Peers* Joined();

  int index() const { return index_; }
  int count() const { return static_cast<int>(peers_.size()); }
  int channels() const { return mpi_.largest_tag(); }
  Seconds timeout() const { return timeout_; }
  const std::string& NameOf(int process) const { return peers_[process].name; }

  void Complete(Exchange& exchange, const volatile int32_t* stop);
  // Tells the others that this process will not finish its part of a program.
  void Abandon(const Error& error);
  void ThrowIfFailed();
  // The same, for a program that is yet to start.
  void RequireIntact();
  // Tells the others that this process is exiting. Gives nothing if they can all be expected to
  // exit in good order, and otherwise those that are lost.
  std::optional<std::vector<int>> Leave();

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int kNobody = -1;

  struct Notice {
    enum class Kind : uint8_t { kAlive, kLeaving, kFailed };
    Kind kind = Kind::kAlive;
    int32_t sender = 0;
    int32_t other = kNobody;  // whom the sender waits for, or has lost
    std::array<char, 2036> text{};
  };

  struct Peer {
    std::string name;
    Clock::time_point heard;
    std::optional<Clock::time_point> left;
    std::optional<Clock::time_point> refusing;  // since when no message could be sent to it
    bool has_spoken = false;
    int awaits = kNobody;
    Notice beat;
    Mpi::Message beating{.stage = Mpi::Stage::kDone};
  };

  Peers(const std::string& library, int index, const std::vector<std::string>& hosts,
        Seconds timeout);

  // These need the lock.
  void Watch();
  void ReadNotices(Clock::time_point now);
  void SendBeats(Clock::time_point now);
  bool Advance(Exchange& exchange);
  void CheckOn(int process, Seconds waited);
  std::string WhyLost(const Peer& peer) const;
  void EndJob(const Error& own, const std::string& for_others, int lost);
  void Announce(Notice::Kind kind, const std::string& text);
  std::unique_lock<std::mutex> Lock();

  std::mutex mutex_;
  Mpi mpi_;
  int index_;
  pid_t pid_;
  Seconds timeout_;
  Seconds longest_silence_;
  std::vector<Peer> peers_;  // with this process among them
  Notice received_;
  Notice announced_;
  Mpi::Message receiving_;
  Clock::time_point watched_;
  Clock::time_point next_beat_;
  std::set<Exchange::Route> busy_;
  int awaited_ = kNobody;
  int lost_ = kNobody;
  Outcome failure_;
};

// Where the devices of a run are, if some are in other processes.
struct Placement {
  struct Location {
    int process;
    int ordinal;  // among that process's devices
  };

  Peers* peers = nullptr;
  std::vector<Location> ranks;
};

}  // namespace tenon

#endif  // TENON_RUNTIME_PEERS_H_
