#include "pjrt/trace.h"

#include <algorithm>
#include <map>

#include "pjrt/protobuf.h"

namespace tenon::pjrt {
namespace {

// Field numbers, from the profiler's xplane.proto.
namespace xplane {
constexpr int kPlanes = 1, kWarnings = 3;
constexpr int kId = 1, kName = 2, kLines = 3, kEventMetadata = 4, kStatMetadata = 5;
constexpr int kLineStart = 3, kEvents = 4;
constexpr int kOffset = 2, kDuration = 3, kStats = 4;
constexpr int kInteger = 4, kText = 5;
constexpr int kMapKey = 1, kMapValue = 2;
}  // namespace xplane

// Events refer to their names, and to those of their statistics, by number.
class NameTable {
 public:
  int64_t IdOf(std::string_view name) {
    return ids_.try_emplace(name, std::ssize(ids_) + 1).first->second;
  }

  void WriteTo(ProtoWriter& plane, int field) const {
    for (const auto& [name, id] : ids_) {
      const ProtoWriter entry = ProtoWriter().Number(xplane::kId, id).Bytes(xplane::kName, name);
      plane.Message(field,
                    ProtoWriter().Number(xplane::kMapKey, id).Message(xplane::kMapValue, entry));
    }
  }

 private:
  std::map<std::string_view, int64_t> ids_;
};

class PlaneWriter {
 public:
  explicit PlaneWriter(int64_t origin) : origin_(origin) {}

  void Add(const RunRecord& run) {
    const Program& program = run.executable->program;
    std::vector<const Step*> steps;
    ForEachStep(program.steps, [&](const Step& step) { steps.push_back(&step); });
    ProtoWriter& line = lines_[run.thread];
    line.Message(xplane::kEvents, NewEvent(program.name, run.start, run.end));
    for (const Span& span : run.spans) {
      line.Message(xplane::kEvents, StepEvent(program, *steps[span.step], span));
    }
  }

  ProtoWriter Finish(int device) {
    ProtoWriter plane;
    // Viewers know a device by this prefix.
    plane.Number(xplane::kId, device).Bytes(xplane::kName, Concat("/device:CUSTOM:Tenon ", device));
    for (auto& [thread, line] : lines_) {
      line.Number(xplane::kId, thread).Bytes(xplane::kName, Concat("Thread ", thread));
      plane.Message(xplane::kLines, line.Number(xplane::kLineStart, origin_));
    }
    events_.WriteTo(plane, xplane::kEventMetadata);
    stats_.WriteTo(plane, xplane::kStatMetadata);
    return plane;
  }

 private:
  ProtoWriter NewEvent(std::string_view name, int64_t start, int64_t end) {
    constexpr int64_t kPicoseconds = 1000;
    return ProtoWriter()
        .Number(xplane::kId, events_.IdOf(name))
        .Number(xplane::kOffset, (start - origin_) * kPicoseconds)
        .Number(xplane::kDuration, (end - start) * kPicoseconds);
  }

  ProtoWriter Stat(std::string_view name) {
    return ProtoWriter().Number(xplane::kId, stats_.IdOf(name));
  }

  ProtoWriter StepEvent(const Program& program, const Step& step, const Span& span) {
    const auto named = [&](std::string_view label, std::string_view otherwise = {}) {
      return NewEvent(label.empty() ? otherwise : label, span.start, span.end);
    };
    const auto whole = [](double count) {
      return count > 0 ? static_cast<int64_t>(std::min(count, 9e18)) : 0;
    };
    const Overloaded event{
        [&](const Launch& launch) {
          const std::string_view kernel = program.kernels[launch.kernel];
          return ProtoWriter(
              named(launch.label, kernel)
                  .Message(xplane::kStats, Stat("kernel").Bytes(xplane::kText, kernel))
                  .Message(xplane::kStats,
                           Stat("flops").Number(xplane::kInteger, whole(launch.flops)))
                  .Message(xplane::kStats,
                           Stat("bytes_accessed")
                               .Number(xplane::kInteger, whole(launch.bytes_accessed))));
        },
        [&](const CustomCall& call) { return named(call.label, call.target); },
        [&](const Copy&) { return named("copy"); },
        [&](const Repeat&) { return named("repeat"); },
        [&](const While&) { return named("while"); },
        [&](const Branch&) { return named("branch"); },
    };
    return std::visit(event, step.what);
  }

  int64_t origin_;
  std::map<int64_t, ProtoWriter> lines_;
  NameTable events_;
  NameTable stats_;
};

}  // namespace

std::string EncodeTrace(std::span<const std::shared_ptr<const RunRecord>> runs,
                        size_t dropped_runs) {
  if (runs.empty()) return "";
  const int64_t origin = std::ranges::min(runs, {}, &RunRecord::start)->start;
  std::map<int, PlaneWriter> planes;
  for (const auto& run : runs) planes.try_emplace(run->device, origin).first->second.Add(*run);
  ProtoWriter space;
  for (auto& [device, plane] : planes) space.Message(xplane::kPlanes, plane.Finish(device));
  if (dropped_runs > 0) {
    space.Bytes(xplane::kWarnings, Concat("Tenon left out the last ", dropped_runs, " runs."));
  }
  return space.bytes();
}

}  // namespace tenon::pjrt
