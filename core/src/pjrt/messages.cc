#include "pjrt/messages.h"

#include <algorithm>
#include <array>

#include "pjrt/protobuf.h"

namespace tenon::pjrt {
namespace {

// Field numbers, from XLA's compile_options.proto, xla_data.proto, hlo.proto and xla.proto.
namespace options_field {
constexpr int kBuildOptions = 3, kPortable = 4, kOverrides = 7;
}
namespace override_field {
constexpr int kName = 1, kValue = 2, kInteger = 3;
}
namespace build_field {
constexpr int kDeviceOrdinal = 1, kReplicas = 4, kPartitions = 5, kAssignment = 9;
}
namespace assignment_field {
constexpr int kReplicas = 1, kComputations = 2, kDevices = 3, kDeviceIds = 1;
}
namespace shape_field {
constexpr int kElement = 2, kDims = 3, kTuple = 4, kLayout = 5, kDynamic = 6;
constexpr int kMinorToMajor = 1, kTailPadding = 16;
}  // namespace shape_field
namespace signature_field {
constexpr int kParameters = 1, kResult = 2, kNames = 3;
}
namespace instruction_field {
constexpr int kName = 1, kOpcode = 2, kShape = 3, kParameter = 9, kTarget = 28, kId = 35;
constexpr int kOperands = 36, kConfig = 43, kApiVersion = 77;
}  // namespace instruction_field
namespace computation_field {
constexpr int kName = 1, kInstructions = 2, kSignature = 4, kId = 5, kRoot = 6;
}
namespace module_field {
constexpr int kName = 1, kEntryName = 2, kComputations = 3, kSignature = 4, kEntryId = 6;
constexpr int kAliases = 8, kOutputSharding = 12, kParameterShardings = 14;
}  // namespace module_field
namespace sharding_field {
constexpr int kType = 1, kTuple = 5;
}
namespace alias_field {
constexpr int kEntries = 1, kOutput = 1, kParameter = 2, kKind = 4;
}
namespace config_field {
constexpr int kModule = 1, kConfig = 2, kSignature = 1, kReplicas = 4, kPartitions = 5;
}
namespace topology_field {
constexpr int kPlatformName = 2, kSpecific = 9, kTypeUrl = 1, kValue = 2;
// Tenon's own, inside that value.
constexpr int kBackend = 1, kDevices = 2, kKind = 1, kTarget = 2, kProcess = 3;
}  // namespace topology_field
constexpr std::string_view kTopologyType = "type.googleapis.com/tenon.Topology";

// A field's last occurrence is the one that counts.
std::string_view FieldOf(std::string_view message, uint64_t field) {
  std::string_view found;
  for (ProtoReader reader(message); reader.Next();) {
    if (reader.field() == field) found = reader.bytes();
  }
  return found;
}

// For each partition, the device of each replica.
std::vector<std::vector<int64_t>> ParseAssignment(std::string_view assignment) {
  std::vector<std::vector<int64_t>> partitions;
  for (ProtoReader outer(assignment); outer.Next();) {
    if (outer.field() != assignment_field::kDevices) continue;
    std::vector<int64_t>& replicas = partitions.emplace_back();
    for (ProtoReader ids(outer.bytes()); ids.Next();) {
      if (ids.field() != assignment_field::kDeviceIds) continue;
      if (ids.bytes().empty()) replicas.push_back(ids.number());
      for (ProtoReader packed(ids.bytes()); !packed.done();) {
        replicas.push_back(static_cast<int64_t>(packed.Varint()));
      }
    }
  }
  return partitions;
}

void ParseBuildOptions(std::string_view message, CompileOptions& options) {
  int64_t ordinal = 0;
  std::vector<std::vector<int64_t>> assigned;
  for (ProtoReader reader(message); reader.Next();) {
    const uint64_t field = reader.field();
    if (field == build_field::kDeviceOrdinal) ordinal = std::max<int64_t>(reader.number(), 0);
    if (field == build_field::kReplicas) options.replicas = std::max<int64_t>(reader.number(), 1);
    if (field == build_field::kPartitions)
      options.partitions = std::max<int64_t>(reader.number(), 1);
    if (field == build_field::kAssignment) assigned = ParseAssignment(reader.bytes());
  }
  if (options.replicas > kMaxDevices / options.partitions) {
    Fail(Code::kInvalidArgument, "A program can run on at most ", kMaxDevices, " devices.");
  }
  const auto is_whole = [&](const auto& ids) { return std::ssize(ids) == options.replicas; };
  if (!assigned.empty() &&
      (std::ssize(assigned) != options.partitions || !std::ranges::all_of(assigned, is_whole))) {
    Fail(Code::kInvalidArgument, "The device assignment is not one of ", options.replicas,
         " replicas and ", options.partitions, " partitions.");
  }
  const int64_t count = options.replicas * options.partitions;
  options.devices.clear();
  for (int64_t rank = 0; rank < count; ++rank) {
    const int64_t by_default = count == 1 ? ordinal : rank;
    options.devices.push_back(assigned.empty()
                                  ? by_default
                                  : assigned[rank % options.partitions][rank / options.partitions]);
  }
}

// XLA's own options have no effect here, but clients and libraries pass them for any device.
void ParseOverride(std::string_view message, CompileOptions& options) {
  constexpr auto kEfforts =
      std::to_array<std::string_view>({"exec_time_optimization_effort", "memory_fitting_effort",
                                       "optimization_level", "memory_fitting_level"});
  const std::string_view name = FieldOf(message, override_field::kName);
  if (name.starts_with("xla_") || std::ranges::find(kEfforts, name) != kEfforts.end()) return;
  if (name != "tenon_callback_table") {
    Fail(Code::kInvalidArgument, "No such compile option: '", name, "'");
  }
  for (ProtoReader reader(FieldOf(message, override_field::kValue)); reader.Next();) {
    if (reader.field() == override_field::kInteger) options.callback_table = reader.number();
  }
}

ProtoWriter EncodeShape(const ArrayType& type) {
  ProtoWriter shape;
  shape.Number(shape_field::kElement, type.element().xla_code);
  if (type.element().is_token()) return shape;
  ProtoWriter layout;
  for (const int64_t dim : type.logical_dims()) {
    shape.Number(shape_field::kDims, dim).Number(shape_field::kDynamic, 0);
  }
  for (const int64_t axis : type.MinorToMajor()) layout.Number(shape_field::kMinorToMajor, axis);
  return shape.Message(shape_field::kLayout, layout.Number(shape_field::kTailPadding, 1));
}

ProtoWriter EncodeResultShape(const std::vector<Output>& outputs) {
  if (outputs.size() == 1) return EncodeShape(*outputs[0].type);
  constexpr int kTupleType = 13;
  ProtoWriter tuple;
  tuple.Number(shape_field::kElement, kTupleType);
  for (const Output& output : outputs)
    tuple.Message(shape_field::kTuple, EncodeShape(*output.type));
  return tuple;
}

ProtoWriter EncodeAliases(const Executable& executable) {
  constexpr int kMayAlias = 1;
  const Program& program = executable.program;
  ProtoWriter aliases;
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const Place& place = executable.plan.places[program.outputs[i].slot];
    if (place.kind != Place::Kind::kParameter || program.outputs[i].type->bytes() == 0) continue;
    ProtoWriter entry;
    if (program.outputs.size() != 1) entry.Number(alias_field::kOutput, static_cast<int64_t>(i));
    entry.Number(alias_field::kParameter, place.index).Number(alias_field::kKind, kMayAlias);
    aliases.Message(alias_field::kEntries, entry);
  }
  return aliases;
}

std::string EncodeResultSharding(const std::vector<std::string_view>& outputs) {
  if (outputs.size() == 1) return std::string(outputs[0]);
  constexpr int kTupleSharding = 2;
  ProtoWriter tuple;
  tuple.Number(sharding_field::kType, kTupleSharding);
  for (const std::string_view output : outputs) tuple.Bytes(sharding_field::kTuple, output);
  return tuple.bytes();
}

// Protobuf refuses a name that is not UTF-8, and HLO allows even less.
std::string Identifier(std::string_view name) {
  std::string identifier(name.empty() ? "program" : name);
  std::ranges::replace_if(identifier, [](char c) { return c <= ' ' || c > '~'; }, '_');
  return identifier;
}

ProtoWriter StartInstruction(int64_t id, std::string_view name, std::string_view opcode,
                             const ProtoWriter& shape) {
  return ProtoWriter()
      .Bytes(instruction_field::kName, name)
      .Bytes(instruction_field::kOpcode, opcode)
      .Message(instruction_field::kShape, shape)
      .Number(instruction_field::kId, id);
}

}  // namespace

CompileOptions ParseCompileOptions(std::string_view message) {
  CompileOptions options;
  for (ProtoReader reader(message); reader.Next();) {
    if (reader.field() == options_field::kBuildOptions) ParseBuildOptions(reader.bytes(), options);
    if (reader.field() == options_field::kPortable) options.portable = reader.number() != 0;
    if (reader.field() == options_field::kOverrides) ParseOverride(reader.bytes(), options);
  }
  return options;
}

std::string EncodeCompileOptions(const CompileOptions& options) {
  ProtoWriter build;
  build.Number(build_field::kReplicas, options.replicas)
      .Number(build_field::kPartitions, options.partitions)
      .Bytes(build_field::kAssignment, EncodeDeviceAssignment(options));
  return ProtoWriter()
      .Message(options_field::kBuildOptions, build)
      .Number(options_field::kPortable, options.portable ? 1 : 0)
      .bytes();
}

std::string EncodeTopology(const Topology& topology) {
  using namespace topology_field;
  ProtoWriter own;
  own.Bytes(kBackend, topology.backend);
  for (const Topology::Device& device : topology.devices) {
    ProtoWriter described;
    described.Bytes(kKind, device.kind).Bytes(kTarget, device.target);
    if (device.process != 0) described.Number(kProcess, device.process);
    own.Message(kDevices, described);
  }
  return ProtoWriter()
      .Bytes(kPlatformName, topology.platform_name)
      .Message(kSpecific, ProtoWriter().Bytes(kTypeUrl, kTopologyType).Message(kValue, own))
      .bytes();
}

Topology ParseTopology(std::string_view message) {
  using namespace topology_field;
  const std::string_view specific = FieldOf(message, kSpecific);
  if (FieldOf(specific, kTypeUrl) != kTopologyType) {
    Fail(Code::kInvalidArgument, "The topology is not one of Tenon's.");
  }
  const std::string_view own = FieldOf(specific, kValue);
  Topology topology{Concat(FieldOf(own, kBackend)), Concat(FieldOf(message, kPlatformName)), {}};
  for (ProtoReader reader(own); reader.Next();) {
    if (reader.field() != kDevices) continue;
    topology.devices.push_back(
        {Concat(FieldOf(reader.bytes(), kKind)), Concat(FieldOf(reader.bytes(), kTarget))});
    for (ProtoReader part(reader.bytes()); part.Next();) {
      if (part.field() == kProcess)
        topology.devices.back().process = static_cast<int>(part.number());
    }
  }
  if (topology.devices.empty() || std::ssize(topology.devices) > kMaxDevices) {
    Fail(Code::kInvalidArgument, "A topology cannot have ", topology.devices.size(), " devices.");
  }
  return topology;
}

std::string EncodeDeviceAssignment(const CompileOptions& options) {
  ProtoWriter assignment;
  assignment.Number(assignment_field::kReplicas, options.replicas)
      .Number(assignment_field::kComputations, options.partitions);
  for (int64_t partition = 0; partition < options.partitions; ++partition) {
    ProtoWriter ids;
    for (int64_t rank = partition; rank < std::ssize(options.devices); rank += options.partitions) {
      ids.Number(assignment_field::kDeviceIds, options.devices[rank]);
    }
    assignment.Message(assignment_field::kDevices, ids);
  }
  return assignment.bytes();
}

std::string EncodeHloView(const Executable& executable) {
  constexpr int64_t kComputationId = 1;
  const Program& program = executable.program;
  const ProtoWriter result = EncodeResultShape(program.outputs);
  const int64_t root_id = std::ssize(program.parameters);
  ProtoWriter root = StartInstruction(root_id, "program", "custom-call", result);
  root.Bytes(instruction_field::kTarget, "tenon")
      .Number(instruction_field::kApiVersion, 1)
      .Bytes(instruction_field::kConfig, Describe(executable));

  ProtoWriter signature;
  ProtoWriter computation;
  for (int64_t id = 0; const Parameter& parameter : program.parameters) {
    const std::string name = Concat("parameter", id);
    const ProtoWriter shape = EncodeShape(parameter.type);
    signature.Message(signature_field::kParameters, shape).Bytes(signature_field::kNames, name);
    computation.Message(
        computation_field::kInstructions,
        StartInstruction(id, name, "parameter", shape).Number(instruction_field::kParameter, id));
    root.Number(instruction_field::kOperands, id++);
  }
  signature.Message(signature_field::kResult, result);
  computation.Message(computation_field::kInstructions, root)
      .Bytes(computation_field::kName, "main")
      .Message(computation_field::kSignature, signature)
      .Number(computation_field::kId, kComputationId)
      .Number(computation_field::kRoot, root_id);

  ProtoWriter module;
  module.Bytes(module_field::kName, Identifier(program.name))
      .Bytes(module_field::kEntryName, "main")
      .Message(module_field::kComputations, computation)
      .Message(module_field::kSignature, signature)
      .Number(module_field::kEntryId, kComputationId)
      .Message(module_field::kAliases, EncodeAliases(executable));
  for (const std::string_view sharding : program.parameter_shardings) {
    module.Bytes(module_field::kParameterShardings, sharding);
  }
  if (!program.output_shardings.empty()) {
    module.Bytes(module_field::kOutputSharding, EncodeResultSharding(program.output_shardings));
  }
  ProtoWriter config;
  config.Message(config_field::kSignature, signature)
      .Number(config_field::kReplicas, program.replicas)
      .Number(config_field::kPartitions, program.partitions);
  return ProtoWriter()
      .Message(config_field::kModule, module)
      .Message(config_field::kConfig, config)
      .bytes();
}

}  // namespace tenon::pjrt
