#include "xla/pjrt/plugin.h"

#include <atomic>

#include "comm/shm/heap.h"
#include "xla/memory/buffer_pool.h"
#include "xla/pjrt/compile.h"
#include "xla/pjrt/cpu_api.h"
#include "xla/pjrt/execute.h"
#include "xla/pjrt/profiler.h"
#include "xla/spmd/lineage.h"

namespace xla_coll::pjrt {
namespace {

Options options;
std::atomic<PJRT_Client*> client;
PJRT_Device* own_device = nullptr;

// Exceptions must not cross the C boundary.
template <auto kFunction, typename Args>
PJRT_Error* Guarded(Args* args) {
  try {
    return kFunction(args);
  } catch (const std::exception& error) {
    return NewError(error.what());
  }
}

PJRT_Error* CreateClient(PJRT_Client_Create_Args* args) {
  constexpr std::string_view kOption = "cpu_device_count";
  const PJRT_NamedValue device_count{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                                     .name = kOption.data(),
                                     .name_size = kOption.size(),
                                     .type = PJRT_NamedValue_kInt64,
                                     .int64_value = options.devices(),
                                     .value_size = 1};
  PJRT_Client_Create_Args create{.struct_size = PJRT_Client_Create_Args_STRUCT_SIZE,
                                 .create_options = &device_count,
                                 .num_options = 1};
  ThrowIfError(Cpu().PJRT_Client_Create(&create));
  PJRT_Client_LookupDevice_Args lookup{.struct_size = PJRT_Client_LookupDevice_Args_STRUCT_SIZE,
                                       .client = create.client,
                                       .id = static_cast<int>(options.rank)};
  ThrowIfError(Cpu().PJRT_Client_LookupDevice(&lookup));
  own_device = lookup.device;
  client = args->client = create.client;
  return nullptr;
}

PJRT_Error* AddressableDevices(PJRT_Client_AddressableDevices_Args* args) {
  args->addressable_devices = &own_device;
  args->num_addressable_devices = 1;
  return nullptr;
}

PJRT_Error* IsAddressable(PJRT_Device_IsAddressable_Args* args) {
  args->is_addressable = args->device == own_device;
  return nullptr;
}

PJRT_Error* ClientProcessIndex(PJRT_Client_ProcessIndex_Args* args) {
  args->process_index = static_cast<int>(options.rank);
  return nullptr;
}

PJRT_Error* DeviceProcessIndex(PJRT_DeviceDescription_ProcessIndex_Args* args) {
  PJRT_DeviceDescription_Id_Args id{.struct_size = PJRT_DeviceDescription_Id_Args_STRUCT_SIZE,
                                    .device_description = args->device_description};
  PJRT_Error* error = Cpu().PJRT_DeviceDescription_Id(&id);
  args->process_index = id.id;
  return error;
}

PJRT_Error* CompileForThisRank(PJRT_Client_Compile_Args* args) {
  ReleaseFreeHeap();
  Compile(*args, options);
  return nullptr;
}

PJRT_Error* ExecuteOnOwnDevice(PJRT_LoadedExecutable_Execute_Args* args) {
  // torch_xla names no device for a partitioned graph, and means all of this process's.
  if (args->execute_device == nullptr && options.world_size == 1) {
    return Execute(*args, client, nullptr);
  }
  return Execute(*args, client,
                 args->execute_device != nullptr ? args->execute_device : own_device);
}

PJRT_Error* Upload(PJRT_Client_BufferFromHostBuffer_Args* args) {
  PJRT_Error* error = Cpu().PJRT_Client_BufferFromHostBuffer(args);
  if (error == nullptr) spmd::Lineage::Get().Uploaded(args->buffer, {args->dims, args->num_dims});
  return error;
}

PJRT_Error* DestroyBuffer(PJRT_Buffer_Destroy_Args* args) {
  spmd::Lineage::Get().Forget(args->buffer);
  return Cpu().PJRT_Buffer_Destroy(args);
}

PJRT_Api MakeApi() {
  PJRT_Api api = Cpu();
  api.extension_start = WithProfiler(api.extension_start);
  api.PJRT_Error_Destroy = DestroyError;
  api.PJRT_Error_Message = GetErrorMessage;
  api.PJRT_Error_GetCode = GetErrorCode;
  api.PJRT_Client_Create = Guarded<CreateClient>;
  if (options.world_size > 1) {
    api.PJRT_Client_AddressableDevices = AddressableDevices;
    api.PJRT_Client_ProcessIndex = ClientProcessIndex;
    api.PJRT_Device_IsAddressable = IsAddressable;
    api.PJRT_DeviceDescription_ProcessIndex = DeviceProcessIndex;
    api.PJRT_Client_BufferFromHostBuffer = Guarded<Upload>;
    api.PJRT_Buffer_Destroy = DestroyBuffer;
  }
  api.PJRT_Client_Compile = Guarded<CompileForThisRank>;
  api.PJRT_LoadedExecutable_Destroy = DestroyExecutable;
  api.PJRT_LoadedExecutable_Execute = Guarded<ExecuteOnOwnDevice>;
  return api;
}

}  // namespace

void PreparePlugin(const std::string& cpu_plugin_path, const Options& chosen) {
  options = chosen;
  if (options.shares_memory) comm::Heap::Get().Share();
  LoadCpuPlugin(cpu_plugin_path);
}

bool PluginIsRunning() { return client != nullptr; }

const Options& PluginOptions() { return options; }

}  // namespace xla_coll::pjrt

extern "C" [[gnu::visibility("default")]] const PJRT_Api* GetPjrtApi() {
  static const PJRT_Api api = xla_coll::pjrt::MakeApi();
  return &api;
}
