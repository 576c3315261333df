#include "runtime/peers.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <thread>
#include <utility>

#include "base/error.h"

namespace tenon {
namespace {

using namespace std::chrono_literals;
using Stage = Mpi::Stage;

constexpr int kNoticeTag = 0;  // channels come after it
// MPI counts in 32 bits. Each piece that arrives also shows that the other side is at work.
constexpr size_t kPieceBytes = 4 << 20;
// Few enough that the library always has room for a notice.
constexpr size_t kMaxSendsUnderWay = 16;
constexpr auto kWatchPeriod = 20ms;
constexpr auto kBeatPeriod = 500ms;
// For what a process sent before it left or lost its connection, and for last words.
constexpr auto kGrace = 1s;
// JAX ends every process once one has been silent for 100 s. An error should come first.
constexpr Peers::Seconds kLongestSilence = 60s;

constinit std::atomic<Peers*> joined_peers = nullptr;

template <typename T>
std::span<std::byte> BytesOf(T& object) {
  return std::as_writable_bytes(std::span(&object, 1));
}

std::string InSeconds(Peers::Seconds time) {
  return Concat(std::chrono::round<std::chrono::seconds>(time).count(), " s");
}

// Sleeping makes a wait at most an eighth longer.
void PauseAfter(Peers::Seconds idle) {
  if (idle < 1ms) return std::this_thread::yield();
  std::this_thread::sleep_for(std::min<Peers::Seconds>(idle / 8, 2ms));
}

}  // namespace

Exchange::Link& Exchange::LinkTo(Route route) {
  const auto [place, is_new] = links_.try_emplace(route);
  Link& link = place->second;
  if (is_new) {
    Add(link.sends, route, BytesOf(signature_));
    Add(link.receives, route, BytesOf(link.signature));
  }
  return link;
}

void Exchange::Add(Queue& queue, Route route, std::span<std::byte> bytes) {
  for (size_t start = 0; start < bytes.size(); start += kPieceBytes) {
    queue.messages.push_back(
        {route.process, bytes.subspan(start, std::min(kPieceBytes, bytes.size() - start))});
  }
}

Peers::Peers(const std::string& library, int index, const std::vector<std::string>& hosts,
             Seconds timeout)
    : mpi_(library),
      index_(index),
      pid_(getpid()),
      timeout_(timeout),
      longest_silence_(std::min(timeout, kLongestSilence)),
      receiving_{Mpi::kAnyProcess, BytesOf(received_)},
      watched_(Clock::now()) {
  for (const std::string& host : hosts) {
    peers_.push_back({Concat("Process ", peers_.size(), " on ", host), watched_});
  }
}

void Peers::Join(const std::string& library, int index, const std::vector<std::string>& hosts,
                 Seconds timeout) {
  if (Joined() != nullptr) Fail(Code::kFailedPrecondition, "A process can join only one job.");
  // Never destroyed, since its thread runs until the process ends.
  joined_peers = new Peers(library, index, hosts, timeout);
  std::thread([&self = *Joined()] {
    for (;; std::this_thread::sleep_for(kWatchPeriod)) {
      const std::scoped_lock lock(self.mutex_);
      if (self.failure_) return;
      self.Watch();
    }
  }).detach();
  // Runs before the library's own destructors, which pull it from under any thread that uses it.
  static_cast<void>(std::atexit([] {
    if (Joined()->pid_ != getpid()) return;
    const std::scoped_lock lock(Joined()->mutex_);
    Joined()->failure_ = Error(Code::kCancelled, "The process is exiting.");
  }));
}

Peers* Peers::Joined() { return joined_peers; }

std::unique_lock<std::mutex> Peers::Lock() {
  if (pid_ != getpid()) Fail(Code::kFailedPrecondition, "A fork cannot reach its parent's peers.");
  return std::unique_lock(mutex_);
}

void Peers::Complete(Exchange& exchange, const volatile int32_t* stop) {
  std::unique_lock lock = Lock();
  for (const auto& [route, link] : exchange.links_) {
    if (busy_.insert(route).second) continue;
    const std::string problem = " ran programs that span processes from two threads at once.";
    EndJob({Code::kFailedPrecondition, peers_[index_].name + problem}, "", kNobody);
  }
  for (Clock::time_point moved = Clock::now(); !failure_;) {
    if (Advance(exchange)) moved = Clock::now();
    const Seconds idle = Clock::now() - moved;
    awaited_ = kNobody;
    for (const auto& [route, link] : exchange.links_) {
      if (link.sends.is_done() && link.receives.is_done()) continue;
      awaited_ = route.process;
      if (idle > kWatchPeriod) CheckOn(route.process, idle);
    }
    if (awaited_ == kNobody) break;
    if (stop != nullptr && __atomic_load_n(stop, __ATOMIC_RELAXED) != 0) {
      EndJob({Code::kCancelled, "The program was interrupted."},
             peers_[index_].name + " was interrupted.", kNobody);
    }
    if (Clock::now() - watched_ > kWatchPeriod) Watch();
    lock.unlock();
    PauseAfter(idle);
    lock.lock();
  }
  for (const auto& [route, link] : exchange.links_) busy_.erase(route);
  if (failure_) throw Error(*failure_);
}

// Gives whether any message has finished.
bool Peers::Advance(Exchange& exchange) {
  bool moved = false;
  const auto advance = [&](Exchange::Queue& queue, size_t most, const auto& step) {
    // In order, since that is how the two sides match them.
    for (; queue.started < std::min(queue.messages.size(), queue.done + most); ++queue.started) {
      step(queue.messages[queue.started]);
      if (queue.messages[queue.started].stage == Stage::kUnsent) break;
    }
    for (; queue.done < queue.started; ++queue.done, moved = true) {
      step(queue.messages[queue.done]);
      const Stage stage = queue.messages[queue.done].stage;
      if (stage != Stage::kDone) return stage != Stage::kFailed;
    }
    return true;
  };
  for (auto& [route, link] : exchange.links_) {
    const int tag = kNoticeTag + 1 + route.channel;
    const bool sound = advance(link.receives, link.receives.messages.size(),
                               [&](Mpi::Message& message) { mpi_.Receive(message, tag); }) &&
                       advance(link.sends, kMaxSendsUnderWay,
                               [&](Mpi::Message& message) { mpi_.Send(message, tag); });
    const std::string& name = peers_[route.process].name;
    if (link.receives.done > 0 && link.signature != exchange.signature_) {
      EndJob({Code::kFailedPrecondition,
              Concat(name, " and process ", index_, " reached different collectives. Processes ",
                     "must run the same programs in the same order, and take the same way through ",
                     "the branches and loops that hold a collective.")},
             "", kNobody);
    } else if (!sound) {
      EndJob({Code::kUnavailable, Concat(name, " was cut off in a transfer: ", mpi_.LastError())},
             "", route.process);
    }
    if (failure_) break;
  }
  return moved;
}

// Follows who waits for whom, so as to name the cause and not another that it holds up.
void Peers::CheckOn(int process, Seconds waited) {
  for (int hops = 0; hops < count(); ++hops) {
    const Peer& peer = peers_[process];
    if (peer.left && Clock::now() - *peer.left > kGrace && waited > kGrace) {
      return EndJob({Code::kUnavailable, peer.name + " has exited."}, "", kNobody);
    }
    if (const std::string why = WhyLost(peer); !why.empty()) {
      return EndJob({Code::kUnavailable, peer.name + why}, "", process);
    }
    if (peer.awaits == kNobody || peer.awaits == index_ || watched_ - peer.heard > kGrace) break;
    process = peer.awaits;
  }
  if (waited < timeout_) return;
  EndJob({Code::kUnavailable,
          Concat(peers_[process].name, " has not reached a collective after ", InSeconds(timeout_),
                 ". If it is only slow, raise TENON_PEER_TIMEOUT.")},
         "", process);
}

std::string Peers::WhyLost(const Peer& peer) const {
  if (peer.left) return "";
  const Seconds silence = watched_ - peer.heard;
  if (peer.refusing && watched_ - *peer.refusing > kGrace && silence > kGrace) {
    return " has died, or the connection to it is broken.";
  }
  if (silence < longest_silence_) return "";
  return Concat(" has not answered for ", InSeconds(silence), ". It is stopped or cut off.");
}

void Peers::Watch() {
  if (failure_) return;
  const Clock::time_point now = Clock::now();
  // If this process was the one that stood still, the others' silence means nothing.
  if (now - watched_ > kGrace) {
    for (Peer& peer : peers_) peer.heard = now;
  }
  watched_ = now;
  ReadNotices(now);
  if (!failure_) SendBeats(now);
}

void Peers::ReadNotices(Clock::time_point now) {
  const auto is_process = [&](int process) { return process >= 0 && process < count(); };
  while (!failure_) {
    mpi_.Receive(receiving_, kNoticeTag);
    if (receiving_.stage == Stage::kUnsent || receiving_.stage == Stage::kUnderWay) return;
    const Notice notice = received_;
    if (std::exchange(receiving_.stage, Stage::kUnsent) == Stage::kFailed) return;
    if (!is_process(notice.sender)) continue;
    Peer& peer = peers_[notice.sender];
    peer.heard = now;
    peer.has_spoken = true;
    peer.awaits = is_process(notice.other) ? notice.other : kNobody;
    if (notice.kind == Notice::Kind::kLeaving) peer.left = now;
    if (notice.kind == Notice::Kind::kFailed) {
      lost_ = peer.awaits;
      failure_ = Error(Code::kUnavailable,
                       std::string(notice.text.begin(), std::ranges::find(notice.text, '\0')));
    }
  }
}

void Peers::SendBeats(Clock::time_point now) {
  if (now < next_beat_) return;
  next_beat_ = now + kBeatPeriod;
  for (int process = 0; process < count(); ++process) {
    Peer& peer = peers_[process];
    if (process == index_ || peer.left) continue;
    if (peer.beating.stage == Stage::kUnderWay) mpi_.Send(peer.beating, kNoticeTag);
    if (peer.beating.stage == Stage::kUnderWay) continue;
    peer.beat.sender = index_;
    peer.beat.other = awaited_;
    peer.beating = {process, BytesOf(peer.beat).first(offsetof(Notice, text))};
    mpi_.Send(peer.beating, kNoticeTag);
    if (peer.beating.stage == Stage::kUnderWay || peer.beating.stage == Stage::kDone) {
      peer.refusing.reset();
    } else if (peer.has_spoken && !peer.refusing) {
      peer.refusing = now;
    }
  }
}

// The others get the same message, unless one is given for them.
void Peers::EndJob(const Error& own, const std::string& for_others, int lost) {
  if (failure_) return;
  failure_ = own;
  lost_ = lost;
  Announce(Notice::Kind::kFailed, for_others.empty() ? own.what() : for_others);
}

void Peers::Announce(Notice::Kind kind, const std::string& text) {
  announced_ = {kind, index_, lost_};
  // A traceback ends with its cause, so it is the middle that goes.
  const size_t kept = (announced_.text.size() / 2) - 8;
  const std::string fitting =
      text.size() < announced_.text.size()
          ? text
          : Concat(text.substr(0, kept), "\n...\n", text.substr(text.size() - kept));
  std::ranges::copy(fitting, announced_.text.begin());
  std::vector<Mpi::Message> messages;
  for (int process = 0; process < count(); ++process) {
    if (process != index_ && !peers_[process].refusing) {
      messages.push_back({process, BytesOf(announced_)});
    }
  }
  for (const Clock::time_point end = Clock::now() + kGrace; !messages.empty() && Clock::now() < end;
       std::this_thread::sleep_for(100us)) {
    for (Mpi::Message& message : messages) mpi_.Send(message, kNoticeTag);
    std::erase_if(messages, [](const Mpi::Message& sent) { return sent.stage >= Stage::kDone; });
  }
}

void Peers::Abandon(const Error& error) {
  if (pid_ != getpid()) return;
  const std::scoped_lock lock(mutex_);
  const std::string news =
      error.code() == Code::kCancelled ? " was interrupted." : Concat(" failed: ", error.what());
  EndJob(error, peers_[index_].name + news, kNobody);
}

void Peers::ThrowIfFailed() {
  const std::unique_lock lock = Lock();
  if (failure_) throw Error(*failure_);
}

void Peers::RequireIntact() {
  const std::unique_lock lock = Lock();
  if (!failure_) return;
  Fail(Code::kUnavailable, "The processes can no longer exchange data: ", failure_->what());
}

std::optional<std::vector<int>> Peers::Leave() {
  const std::unique_lock lock = Lock();
  std::vector<int> lost;
  for (int process = 0; process < count(); ++process) {
    if (process == lost_ || (process != index_ && !WhyLost(peers_[process]).empty())) {
      lost.push_back(process);
    }
  }
  if (!failure_) Announce(Notice::Kind::kLeaving, "");
  const bool some_left =
      std::ranges::any_of(peers_, [](const Peer& x) { return x.left.has_value(); });
  if (lost.empty() && (!failure_ || some_left)) return std::nullopt;
  return lost;
}

}  // namespace tenon
