#include "pjrt/extensions.h"

#include "pjrt/executable.h"
#include "pjrt/objects.h"
#include "runtime/builtin_handlers.h"

namespace tenon::pjrt {

struct SerializedLayout {
  std::string text;
};

namespace {

template <auto kFunction, typename Args>
PJRT_Error* Extension(Args* args) {
  return Enter("an extension's function", args, sizeof(Args), kFunction);
}

void DestroyLayout(LayoutDestroyArgs& args) { delete args.layout; }

// HLO's notation: the dimensions from minor to major.
void SerializeLayout(LayoutSerializeArgs& args) {
  args.serialized = new SerializedLayout{Concat("{", Listed(args.layout->minor_to_major), "}")};
  args.deleter = [](SerializedLayout* serialized) { delete serialized; };
  SetString(args.serialized->text, args.bytes, args.size);
}

void DefaultLayout(DefaultLayoutArgs& args) {
  const std::vector<int64_t> dims(args.rank);
  args.layout = new Layout{ArrayType(ElementType::Named("bool"), dims).MinorToMajor()};
}

void BufferLayout(BufferLayoutArgs& args) {
  args.layout = new Layout{args.buffer->buffer.type().MinorToMajor()};
}

void OutputLayouts(ExecutableLayoutsArgs& args) {
  SetList(args.executable->output_layouts.pointers(), args.layouts, args.count);
}

void ParameterLayouts(ExecutableLayoutsArgs& args) {
  SetList(args.executable->parameter_layouts.pointers(), args.layouts, args.count);
}

void RegisterFfiType(FfiTypeArgs& args) {
  args.type_id = ffi::RegisterType({args.name, args.name_size}, args.type_id,
                                   args.info != nullptr ? args.info->deleter : nullptr);
}

void AddUserData(FfiUserDataArgs& args) { args.context->user_data.push_back(args.user_data); }

void RegisterFfiHandler(FfiHandlerArgs& args) {
  RegisterHandler({args.name, args.name_size}, args.handler);
}

}  // namespace

void BindExtensions(PJRT_Api& api) {
  static FfiExtension ffi_extension{
      .base = {sizeof(FfiExtension), PJRT_Extension_Type_FFI, nullptr},
      .register_type = Extension<RegisterFfiType>,
      .add_user_data = Extension<AddUserData>,
      .register_handler = Extension<RegisterFfiHandler>,
  };
  static LayoutsExtension layouts_extension{
      .base = {sizeof(LayoutsExtension), PJRT_Extension_Type_Layouts, &ffi_extension.base},
      .destroy = Extension<DestroyLayout>,
      .serialize = Extension<SerializeLayout>,
      .client_default = Extension<DefaultLayout>,
      .of_buffer = Extension<BufferLayout>,
      .topology_default = Extension<DefaultLayout>,
      .of_outputs = Extension<OutputLayouts>,
      .of_parameters = Extension<ParameterLayouts>,
  };
  api.extension_start = ProfilerExtension(&layouts_extension.base);
}

}  // namespace tenon::pjrt
