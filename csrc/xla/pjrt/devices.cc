#include "xla/pjrt/devices.h"

#include <functional>
#include <string>
#include <vector>

#include "core/error.h"
#include "xla/hlo/message.h"
#include "xla/hlo/schema.h"

namespace xla_coll::pjrt {
namespace {

using hlo::Message;

// Its address is the handle of its description, and for another process's, that of the device too.
struct Description {
  int id;
  std::string name;
};

struct Devices {
  const PJRT_Api& xla;
  int own_id;
  std::vector<Description> descriptions;
  std::vector<PJRT_Device*> handles;
  PJRT_DeviceDescription* xla_description = nullptr;  // of the own device

  PJRT_Device*& own() { return handles[own_id]; }
};

Devices* devices = nullptr;  // never freed: XLA's threads may outlive static objects

// Null for a description of XLA's, as its topology has them.
const Description* Ours(const PJRT_DeviceDescription* handle) {
  const auto* description = reinterpret_cast<const Description*>(handle);
  const std::vector<Description>& all = devices->descriptions;
  const bool is_ours =
      std::less_equal()(&all.front(), description) && std::less_equal()(description, &all.back());
  return is_ours ? description : nullptr;
}

PJRT_Error* CreateBackingClient(PJRT_Client_Create_Args* args) {
  if (PJRT_Error* error = devices->xla.PJRT_Client_Create(args)) return error;
  PJRT_Client_LookupDevice_Args first{.struct_size = PJRT_Client_LookupDevice_Args_STRUCT_SIZE,
                                      .client = args->client};
  if (PJRT_Error* error = devices->xla.PJRT_Client_LookupDevice(&first)) return error;
  PJRT_Device_GetDescription_Args describe{
      .struct_size = PJRT_Device_GetDescription_Args_STRUCT_SIZE, .device = first.device};
  PJRT_Error* error = devices->xla.PJRT_Device_GetDescription(&describe);
  devices->own() = first.device;
  devices->xla_description = describe.device_description;
  return error;
}

PJRT_Error* AllDevices(PJRT_Client_Devices_Args* args) {
  args->devices = devices->handles.data();
  args->num_devices = devices->handles.size();
  return nullptr;
}

template <typename Args>
PJRT_Error* AddressableDevices(Args* args) {
  args->addressable_devices = &devices->own();
  args->num_addressable_devices = 1;
  return nullptr;
}

PJRT_Error* AddressableMemories(PJRT_Client_AddressableMemories_Args* args) {
  PJRT_Device_AddressableMemories_Args own{
      .struct_size = PJRT_Device_AddressableMemories_Args_STRUCT_SIZE, .device = devices->own()};
  PJRT_Error* error = devices->xla.PJRT_Device_AddressableMemories(&own);
  args->addressable_memories = own.memories;
  args->num_addressable_memories = own.num_memories;
  return error;
}

PJRT_Error* LookupDevice(PJRT_Client_LookupDevice_Args* args) {
  if (args->id < 0 || args->id >= std::ssize(devices->handles)) {
    return devices->xla.PJRT_Client_LookupDevice(args);  // for its error
  }
  args->device = devices->handles[args->id];
  return nullptr;
}

// DLPack names a device in this way. Host memory can only go to this process's, whatever it says.
PJRT_Error* LookupAddressableDevice(PJRT_Client_LookupAddressableDevice_Args* args) {
  args->addressable_device = devices->own();
  return nullptr;
}

PJRT_Error* ClientProcessIndex(PJRT_Client_ProcessIndex_Args* args) {
  args->process_index = devices->own_id;
  return nullptr;
}

PJRT_Error* IsAddressable(PJRT_Device_IsAddressable_Args* args) {
  args->is_addressable = args->device == devices->own();
  return nullptr;
}

PJRT_Error* GetDescription(PJRT_Device_GetDescription_Args* args) {
  void* description = args->device;
  if (args->device == devices->own()) description = &devices->descriptions[devices->own_id];
  args->device_description = static_cast<PJRT_DeviceDescription*>(description);
  return nullptr;
}

// Answers with a description's id in the field `kAnswer`.
template <auto kEntry, auto kAnswer, typename Args>
PJRT_Error* DescribedId(Args* args) {
  const Description* description = Ours(args->device_description);
  if (description == nullptr) return (devices->xla.*kEntry)(args);
  args->*kAnswer = description->id;
  return nullptr;
}

template <auto kEntry, auto kText, auto kSize, typename Args>
PJRT_Error* DescribedName(Args* args) {
  const Description* description = Ours(args->device_description);
  if (description == nullptr) return (devices->xla.*kEntry)(args);
  args->*kText = description->name.data();
  args->*kSize = description->name.size();
  return nullptr;
}

// For what is the same for all devices, and for what makes sense only for the own one.
template <auto kEntry, typename Args>
PJRT_Error* AskOwn(Args* args) {
  if constexpr (requires { args->device; }) {
    args->device = devices->own();
  } else {
    args->device_description = devices->xla_description;
  }
  return (devices->xla.*kEntry)(args);
}

// XLA compiles for as many replicas and partitions as the options say, but wants an assignment of
// devices that it has. Only the instructions that device_ids.h replaces would read that. The own
// device stands there twice, so that XLA fails any that is left, and gives it no wrong id.
PJRT_Error* CompileForOwnDevice(PJRT_Client_Compile_Args* args) {
  namespace field = hlo::device_assignment;
  Message own_device;
  own_device.AddAll(hlo::computation_device::kReplicaDeviceIds,
                    std::vector<int64_t>(kBackingDevices));
  const Message assignment = Message()
                                 .Add(field::kReplicaCount, kBackingDevices)
                                 .Add(field::kComputationCount, 1)
                                 .Add(field::kComputationDevices, own_device);
  constexpr int kBuild = hlo::compile_options::kExecutableBuildOptions;
  Message options = Message::Parse({args->compile_options, args->compile_options_size});
  options.Set(kBuild, options.Child(kBuild).Set(hlo::executable_build_options::kDeviceAssignment,
                                                assignment));
  const std::string serialized = options.Serialize();
  args->compile_options = serialized.data();
  args->compile_options_size = serialized.size();
  return devices->xla.PJRT_Client_Compile(args);
}

}  // namespace

int OwnDeviceId() { return devices->own_id; }

PJRT_Api WithDeviceForEachProcess(const PJRT_Api& xla, int own, int count) {
  devices = new Devices{xla, own};
  devices->descriptions.reserve(count);
  for (int id = 0; id < count; ++id) {
    devices->descriptions.push_back({id, Cat("CpuDevice(id=", id, ")")});
    devices->handles.push_back(reinterpret_cast<PJRT_Device*>(&devices->descriptions.back()));
  }

  PJRT_Api api = xla;
  api.PJRT_Client_Create = CreateBackingClient;
  api.PJRT_Client_Devices = AllDevices;
  api.PJRT_Client_AddressableDevices = AddressableDevices;
  api.PJRT_Client_AddressableMemories = AddressableMemories;
  api.PJRT_Client_LookupDevice = LookupDevice;
  api.PJRT_Client_LookupAddressableDevice = LookupAddressableDevice;
  api.PJRT_Client_ProcessIndex = ClientProcessIndex;
  api.PJRT_Client_Compile = CompileForOwnDevice;
  api.PJRT_LoadedExecutable_AddressableDevices = AddressableDevices;

  api.PJRT_Device_IsAddressable = IsAddressable;
  api.PJRT_Device_GetDescription = GetDescription;
  api.PJRT_Device_LocalHardwareId = AskOwn<&PJRT_Api::PJRT_Device_LocalHardwareId>;
  api.PJRT_Device_AddressableMemories = AskOwn<&PJRT_Api::PJRT_Device_AddressableMemories>;
  api.PJRT_Device_DefaultMemory = AskOwn<&PJRT_Api::PJRT_Device_DefaultMemory>;
  api.PJRT_Device_MemoryStats = AskOwn<&PJRT_Api::PJRT_Device_MemoryStats>;

  api.PJRT_DeviceDescription_Id =
      DescribedId<&PJRT_Api::PJRT_DeviceDescription_Id, &PJRT_DeviceDescription_Id_Args::id>;
  api.PJRT_DeviceDescription_ProcessIndex =
      DescribedId<&PJRT_Api::PJRT_DeviceDescription_ProcessIndex,
                  &PJRT_DeviceDescription_ProcessIndex_Args::process_index>;
  api.PJRT_DeviceDescription_ToString =
      DescribedName<&PJRT_Api::PJRT_DeviceDescription_ToString,
                    &PJRT_DeviceDescription_ToString_Args::to_string,
                    &PJRT_DeviceDescription_ToString_Args::to_string_size>;
  api.PJRT_DeviceDescription_DebugString =
      DescribedName<&PJRT_Api::PJRT_DeviceDescription_DebugString,
                    &PJRT_DeviceDescription_DebugString_Args::debug_string,
                    &PJRT_DeviceDescription_DebugString_Args::debug_string_size>;
  api.PJRT_DeviceDescription_Kind = AskOwn<&PJRT_Api::PJRT_DeviceDescription_Kind>;
  api.PJRT_DeviceDescription_Attributes = AskOwn<&PJRT_Api::PJRT_DeviceDescription_Attributes>;
  return api;
}

}  // namespace xla_coll::pjrt
