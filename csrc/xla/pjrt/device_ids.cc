#include "xla/pjrt/device_ids.h"

#include "core/error.h"
#include "xla/ffi/api/ffi.h"
#include "xla/hlo/builder.h"
#include "xla/hlo/module.h"
#include "xla/hlo/schema.h"
#include "xla/pjrt/devices.h"

namespace xla_coll::pjrt {

std::string ReplaceDeviceIds(std::string serialized, const hlo::Message& compile_options) {
  namespace field = hlo::hlo_instruction;
  const hlo::Message build = compile_options.Child(hlo::compile_options::kExecutableBuildOptions);
  for (const auto& [opcode, count] :
       {std::pair("replica-id", hlo::executable_build_options::kNumReplicas),
        std::pair("partition-id", hlo::executable_build_options::kNumPartitions)}) {
    if (serialized.find(opcode) == std::string::npos) continue;
    hlo::Module module = hlo::Module::Parse(serialized);
    for (hlo::Computation& computation : module.computations) {
      for (hlo::Message& instruction : computation.instructions()) {
        if (instruction.Bytes(field::kOpcode) != opcode) continue;
        instruction.Set(field::kOpcode, "custom-call")
            .Set(field::kCustomCallTarget, std::string(kDeviceIdName))
            .Set(field::kCustomCallApiVersion, hlo::kTypedFfi)
            .Set(field::kBackendConfig,
                 Cat("{is_only = ", build.Int(count) == 1 ? "true" : "false", "}"));
      }
    }
    serialized = module.Serialize();
  }
  return serialized;
}

XLA_FFI_Error* HandleDeviceId(XLA_FFI_CallFrame* frame) {
  namespace ffi = xla::ffi;
  using Id = ffi::Buffer<ffi::U32>;
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ret<Id>()
                                   .Attr<bool>("is_only")
                                   .To([](ffi::Result<Id> id, bool is_only) {
                                     *id->typed_data() = is_only ? 0 : OwnDeviceId();
                                     return ffi::Error::Success();
                                   })
                                   .release();
  return handler->Call(frame);
}

}  // namespace xla_coll::pjrt
