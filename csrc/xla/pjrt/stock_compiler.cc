#include "xla/pjrt/stock_compiler.h"

#include <algorithm>
#include <memory>

#include "comm/registry.h"
#include "core/error.h"
#include "xla/cache/disk_cache.h"
#include "xla/hlo/builder.h"
#include "xla/hlo/schema.h"
#include "xla/pjrt/cpu_api.h"

namespace xla_coll::pjrt {
namespace {

using cache::DiskCache;
using hlo::Message;

PJRT_LoadedExecutable* CompileAfresh(PJRT_Client* client, std::string module,
                                     const Message& options) {
  constexpr std::string_view kFormat = "hlo";
  const PJRT_Program program{PJRT_Program_STRUCT_SIZE, nullptr,       module.data(), module.size(),
                             kFormat.data(),           kFormat.size()};
  const std::string serialized = options.Serialize();
  return XLA_COLL_CALL_CPU(PJRT_Client_Compile, .client = client, .program = &program,
                           .compile_options = serialized.data(),
                           .compile_options_size = serialized.size())
      .executable;
}

// An HloModuleProtoWithConfig. XLA gives it out only along with machine code, which is made as
// cheaply as it can be, and dropped.
Message OptimizeWithConfig(PJRT_Client* client, const std::string& module, const Message& options) {
  const auto drop = [](PJRT_LoadedExecutable* loaded) {
    XLA_COLL_CALL_CPU(PJRT_LoadedExecutable_Destroy, .executable = loaded);
  };
  constexpr int kInt = hlo::option_override::kIntField;
  const Message cheap = WithFlag(WithFlag(options, "xla_backend_optimization_level", kInt, 0),
                                 "xla_cpu_parallel_codegen_split_count", kInt, 1);
  const std::unique_ptr<PJRT_LoadedExecutable, decltype(drop)> loaded(
      CompileAfresh(client, module, cheap));
  const UniqueExecutable executable = ExecutableOf(loaded.get());

  PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE};
  const auto fetch = [&] {  // only the size, while there is no buffer
    XLA_COLL_CALL_CPU(PJRT_Executable_OptimizedProgram, .executable = executable.get(),
                      .program = &program);
  };
  fetch();
  std::string optimized(program.code_size, '\0');
  program.code = optimized.data();
  fetch();
  return Message::Parse(optimized);
}

std::string OptimizeAfresh(PJRT_Client* client, const std::string& module, const Message& options) {
  return std::string(OptimizeWithConfig(client, module, options)
                         .Bytes(hlo::hlo_module_proto_with_config::kHloModule));
}

// XLA_FLAGS does not tell which flags hold: it may name a file, and XLA reads it only once. So we
// ask XLA with which it compiles a trivial module.
std::string FlagsInForce(PJRT_Client* client) {
  int64_t next_id = 1;
  hlo::Builder builder("flags", next_id);
  builder.Constant(0);
  const Message build = Message()
                            .Add(hlo::executable_build_options::kNumReplicas, 1)
                            .Add(hlo::executable_build_options::kNumPartitions, 1);
  return OptimizeWithConfig(client, hlo::SerializeModule({builder.Finish()}),
                            Message().Add(hlo::compile_options::kExecutableBuildOptions, build))
      .Child(hlo::hlo_module_proto_with_config::kConfig)
      .Child(hlo::hlo_module_config::kDebugOptions)
      .SortMaps()
      .Serialize();
}

// Our own version is no part of it: the module holds all that we add.
std::string KeyOf(PJRT_Client* client, std::string_view product, const std::string& module,
                  const Message& options) {
  static const std::string flags = FlagsInForce(client);
  const std::string serialized = options.Serialize();
  return Cat(product, " by PJRT ", PJRT_API_MINOR, " for ", cache::DescribeTarget(), "\n",
             flags.size(), "\n", flags, serialized.size(), "\n", serialized, module);
}

// Whether to go on waiting for a process that compiles the same graph, and may be frozen. Peers may
// be waiting for this rank meanwhile, so half of each group's timeout is left for it to compile.
bool MayStillWait(std::chrono::milliseconds waited) {
  const comm::Registry& registry = comm::Registry::Get();
  return waited < std::chrono::minutes(5) &&
         std::ranges::all_of(
             registry.All(),
             [&](const auto& group) {
               const auto communicator = registry.Find(group->info().name);
               return !communicator || waited < communicator->timeout() / 2;
             });
}

// Empty if XLA cannot do it.
std::string Serialize(PJRT_LoadedExecutable* loaded) try {
  const UniqueExecutable executable = ExecutableOf(loaded);
  const auto result = XLA_COLL_CALL_CPU(PJRT_Executable_Serialize, .executable = executable.get());
  const std::unique_ptr<PJRT_SerializedExecutable, void (*)(PJRT_SerializedExecutable*)> owner(
      result.serialized_executable, result.serialized_executable_deleter);
  return {result.serialized_bytes, result.serialized_bytes_size};
} catch (const std::runtime_error&) {
  return "";
}

// Null if XLA refuses it.
PJRT_LoadedExecutable* Deserialize(PJRT_Client* client, const std::string& bytes) {
  try {
    return XLA_COLL_CALL_CPU(PJRT_Executable_DeserializeAndLoad, .client = client,
                             .serialized_executable = bytes.data(),
                             .serialized_executable_size = bytes.size())
        .loaded_executable;
  } catch (const std::runtime_error&) {
    return nullptr;
  }
}

}  // namespace

Message WithFlag(Message options, const char* flag, int type, int64_t value) {
  return options.Add(hlo::compile_options::kEnvOptionOverrides,
                     Message()
                         .Add(hlo::map_entry::kKey, flag)
                         .Add(hlo::map_entry::kValue, Message().Add(type, value)));
}

PJRT_LoadedExecutable* CompileWithXla(PJRT_Client* client, const std::string& module,
                                      const Message& options) {
  const std::optional<DiskCache> cache = DiskCache::FromEnvironment();
  if (!cache) return CompileAfresh(client, module, options);
  const std::string key = KeyOf(client, "executable", module, options);
  PJRT_LoadedExecutable* loaded = nullptr;
  const auto compile = [&] {
    loaded = CompileAfresh(client, module, options);
    return cache->is_read_only() ? "" : Serialize(loaded);
  };
  const std::string bytes = cache->LoadOrMake(key, compile, MayStillWait);
  if (loaded == nullptr && !bytes.empty()) loaded = Deserialize(client, bytes);
  if (loaded == nullptr) cache->Store(key, compile());
  return loaded;
}

std::string Optimize(PJRT_Client* client, const std::string& module, const Message& options) {
  const std::optional<DiskCache> cache = DiskCache::FromEnvironment();
  if (!cache) return OptimizeAfresh(client, module, options);
  return cache->LoadOrMake(
      KeyOf(client, "optimized module", module, options),
      [&] { return OptimizeAfresh(client, module, options); }, MayStillWait);
}

}  // namespace xla_coll::pjrt
