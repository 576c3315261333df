#include "pjrt/executable.h"

#include "pjrt/messages.h"

PJRT_Executable::PJRT_Executable(std::shared_ptr<const tenon::Executable> compiled,
                                 tenon::pjrt::CompileOptions compiled_with)
    : executable(std::move(compiled)), options(std::move(compiled_with)) {
  const tenon::Program& program = executable->program;
  for (const tenon::Parameter& parameter : program.parameters)
    parameter_layouts.Add(parameter.type);
  for (const tenon::Output& output : program.outputs) {
    const std::vector<int64_t>& dims = output.type->logical_dims();
    output_elements.push_back(static_cast<PJRT_Buffer_Type>(output.type->element().pjrt_code));
    output_dims.insert(output_dims.end(), dims.begin(), dims.end());
    output_ranks.push_back(dims.size());
    tenon::pjrt::SetString(output.memory_kind.empty() ? "device" : output.memory_kind,
                           output_kinds.emplace_back(), output_kind_sizes.emplace_back());
    output_layouts.Add(*output.type);
  }
  const auto add_cost = [&](std::string_view name, double value) {
    costs.push_back(tenon::pjrt::NamedValue(name, PJRT_NamedValue_kFloat));
    costs.back().float_value = static_cast<float>(value);
  };
  const tenon::Cost cost = tenon::EstimateCost(program);
  add_cost("flops", cost.flops);
  add_cost("bytes accessed", cost.bytes_accessed);
}

struct PJRT_SerializedExecutable {
  std::string bytes;
};

namespace tenon::pjrt {
namespace {

void DestroyExecutable(PJRT_Executable_Destroy_Args& args) { delete args.executable; }

void ExecutableName(PJRT_Executable_Name_Args& args) {
  SetString(args.executable->executable->program.name, args.executable_name,
            args.executable_name_size);
}

void Fingerprint(PJRT_Executable_Fingerprint_Args& args) {
  SetString(args.executable->executable->key, args.executable_fingerprint,
            args.executable_fingerprint_size);
}

void NumReplicas(PJRT_Executable_NumReplicas_Args& args) {
  args.num_replicas = args.executable->executable->program.replicas;
}

void NumPartitions(PJRT_Executable_NumPartitions_Args& args) {
  args.num_partitions = args.executable->executable->program.partitions;
}

void NumOutputs(PJRT_Executable_NumOutputs_Args& args) {
  args.num_outputs = args.executable->output_ranks.size();
}

void OutputElementTypes(PJRT_Executable_OutputElementTypes_Args& args) {
  args.output_types = args.executable->output_elements.data();
  args.num_output_types = args.executable->output_elements.size();
}

void OutputDimensions(PJRT_Executable_OutputDimensions_Args& args) {
  SetList(args.executable->output_ranks, args.dim_sizes, args.num_outputs);
  args.dims = args.executable->output_dims.data();
}

void OutputMemoryKinds(PJRT_Executable_OutputMemoryKinds_Args& args) {
  SetList(args.executable->output_kinds, args.memory_kinds, args.num_outputs);
  args.memory_kind_sizes = args.executable->output_kind_sizes.data();
}

void CodeSize(PJRT_Executable_SizeOfGeneratedCodeInBytes_Args& args) {
  args.size_in_bytes = static_cast<int64_t>(MeasureMemory(*args.executable->executable).code);
}

void CostAnalysis(PJRT_Executable_GetCostAnalysis_Args& args) {
  SetList(args.executable->costs, args.properties, args.num_properties);
}

void CompiledMemoryStats(PJRT_Executable_GetCompiledMemoryStats_Args& args) {
  const MemoryUse use = MeasureMemory(*args.executable->executable);
  args.generated_code_size_in_bytes = static_cast<int64_t>(use.code);
  args.argument_size_in_bytes = static_cast<int64_t>(use.arguments);
  args.output_size_in_bytes = static_cast<int64_t>(use.outputs);
  args.alias_size_in_bytes = static_cast<int64_t>(use.aliased);
  args.temp_size_in_bytes = static_cast<int64_t>(use.arena);
  args.host_generated_code_size_in_bytes = args.host_argument_size_in_bytes = 0;
  args.host_output_size_in_bytes = args.host_alias_size_in_bytes = args.host_temp_size_in_bytes = 0;
  if (TENON_HAS(args, peak_memory_in_bytes)) {
    args.peak_memory_in_bytes =
        static_cast<int64_t>(use.arguments + use.outputs - use.aliased + use.arena);
  }
}

void OptimizedProgram(PJRT_Executable_OptimizedProgram_Args& args) {
  PJRT_Executable& self = *args.executable;
  PJRT_Program& program = *args.program;
  if (!TENON_HAS(program, format_size)) Fail(Code::kInvalidArgument, "PJRT_Program is too small.");
  std::call_once(self.hlo_view_made, [&] { self.hlo_view = EncodeHloView(*self.executable); });
  SetString("hlo_with_config", program.format, program.format_size);
  if (program.code == nullptr) {
    program.code_size = self.hlo_view.size();
  } else if (program.code_size < self.hlo_view.size()) {
    Fail(Code::kInvalidArgument, "The program needs ", self.hlo_view.size(), " bytes.");
  } else {
    self.hlo_view.copy(program.code, self.hlo_view.size());
  }
}

void SerializeExecutable(PJRT_Executable_Serialize_Args& args) {
  const Executable& executable = *args.executable->executable;
  const Recipe& recipe = executable.recipe;
  args.serialized_executable = new PJRT_SerializedExecutable{
      WriteSaved({recipe.source, EncodeCompileOptions(args.executable->options), recipe.backend,
                  recipe.compiler_version, recipe.target, executable.program.encoded})};
  args.serialized_executable_deleter = [](PJRT_SerializedExecutable* saved) { delete saved; };
  SetString(args.serialized_executable->bytes, args.serialized_bytes, args.serialized_bytes_size);
}

}  // namespace

void BindExecutable(PJRT_Api& api) {
  TENON_BIND(api, PJRT_Executable_Serialize, SerializeExecutable);
  TENON_BIND(api, PJRT_Executable_Destroy, DestroyExecutable);
  TENON_BIND(api, PJRT_Executable_Name, ExecutableName);
  TENON_BIND(api, PJRT_Executable_Fingerprint, Fingerprint);
  TENON_BIND(api, PJRT_Executable_NumReplicas, NumReplicas);
  TENON_BIND(api, PJRT_Executable_NumPartitions, NumPartitions);
  TENON_BIND(api, PJRT_Executable_NumOutputs, NumOutputs);
  TENON_BIND(api, PJRT_Executable_OutputElementTypes, OutputElementTypes);
  TENON_BIND(api, PJRT_Executable_OutputDimensions, OutputDimensions);
  TENON_BIND(api, PJRT_Executable_OutputMemoryKinds, OutputMemoryKinds);
  TENON_BIND(api, PJRT_Executable_SizeOfGeneratedCodeInBytes, CodeSize);
  TENON_BIND(api, PJRT_Executable_GetCostAnalysis, CostAnalysis);
  TENON_BIND_TO(api, PJRT_Executable_GetCompiledMemoryStats, CompiledMemoryStats,
                host_temp_size_in_bytes);
  TENON_BIND(api, PJRT_Executable_OptimizedProgram, OptimizedProgram);
}

}  // namespace tenon::pjrt
