#include "xla/pjrt/compile.h"

#include <functional>
#include <memory>
#include <utility>

#include "comm/registry.h"
#include "xla/dense/replace.h"
#include "xla/hlo/message.h"
#include "xla/hlo/schema.h"
#include "xla/overlap/split.h"
#include "xla/pjrt/dense_handlers.h"
#include "xla/pjrt/device_ids.h"
#include "xla/pjrt/execute.h"
#include "xla/pjrt/handler.h"
#include "xla/pjrt/stock_compiler.h"
#include "xla/rewrite/arg_extrema.h"
#include "xla/rewrite/rewrite.h"
#include "xla/spmd/agreement.h"
#include "xla/spmd/graph.h"
#include "xla/spmd/regions.h"
#include "xla/spmd/workarounds.h"

namespace xla_coll::pjrt {
namespace {

using hlo::Message;

Message WithBackendOnly(Message options) {
  constexpr int kField = hlo::compile_options::kExecutableBuildOptions;
  return options.Set(kField,
                     options.Child(kField).Set(hlo::executable_build_options::kRunBackendOnly, 1));
}

bool SpansHosts(std::string_view group) {
  const auto communicator = comm::Registry::Get().Find(group);
  return communicator && communicator->group().SpansHosts();
}

// Calls can be split only in an optimised module, which is worth a first stage where they overlap.
PJRT_LoadedExecutable* CompileRewritten(PJRT_Client* client, std::string module, bool is_optimized,
                                        const Message& options) {
  if (PluginOptions().fast_kernels && HasBlas()) module = dense::Replace(module, is_optimized);
  if (overlap::IsPromising(module, SpansHosts)) {
    if (!std::exchange(is_optimized, true)) module = Optimize(client, module, options);
    module = overlap::SplitCalls(module, SpansHosts);
  }
  if (PluginOptions().world_size > 1) module = ReplaceDeviceIds(std::move(module), options);
  return CompileWithXla(client, module, is_optimized ? WithBackendOnly(options) : options);
}

// XLA partitions the module for all devices. This process then compiles the result once more, with
// calls of our handler for the collectives of its own device.
PJRT_LoadedExecutable* CompilePartition(PJRT_Client* client, const hlo::Module& module,
                                        const Message& xla_options, const Options& options) {
  Partition partition{{spmd::Fingerprint(module), spmd::Describe(module), options.rank}};
  BareGroups groups;
  std::vector<GlobalRank> everyone;
  everyone.reserve(options.world_size);
  for (int rank = 0; rank < options.world_size; ++rank) everyone.push_back(GlobalRank{rank});
  // A process that reads alone must not wait for the others to join a new group. Only a read is
  // known to be compiled after all earlier graphs were started, and so can be compared this early.
  if (spmd::IsRead(module)) {
    partition.world = groups.Connect(everyone);
    AgreeToCompile(partition);
  }
  const auto connect = [&](const std::vector<GlobalRank>& ranks) {
    try {
      return groups.Connect(ranks);
    } catch (const std::exception& error) {
      throw CommError(Cat(kFailurePrefix, spmd::ExplainAbsence(partition.signature, error.what())));
    }
  };
  const rewrite::Process process{options.rank, options.world_size, connect, true};
  Message output_sharding;
  rewrite::Rewritten rewritten =
      rewrite::RewriteOptimized(module.Serialize(), process, [&](const std::string& whole) {
        std::string partitioned = Optimize(client, whole, xla_options);
        output_sharding = Message::Parse(partitioned).Child(hlo::hlo_module::kSpmdOutputSharding);
        return partitioned;
      });
  if (rewritten.communicates) partition.world = groups.Connect(everyone);
  spmd::CompleteSignature(partition.signature, module, output_sharding, rewritten.communicates,
                          options.world_size);
  PJRT_LoadedExecutable* executable =
      CompileRewritten(client, std::move(rewritten.module), true, xla_options);
  NoteGraph(executable, {rewritten.communicates, std::move(groups), std::move(partition)});
  return executable;
}

}  // namespace

void Compile(PJRT_Client_Compile_Args& args, const Options& options) {
  if (std::string_view(args.program->format, args.program->format_size) != "hlo") {
    Refuse("xla_coll's CPU runtime compiles HLO, not StableHLO; unset XLA_STABLEHLO_COMPILE");
  }
  Message xla_options = Message::Parse({args.compile_options, args.compile_options_size});
  const Message build = xla_options.Child(hlo::compile_options::kExecutableBuildOptions);
  if (build.Int(hlo::executable_build_options::kUseAutoSpmdPartitioning) != 0) {
    Refuse("XLA's CPU compiler has no auto-sharding; use xr.use_spmd() and xs.mark_sharding");
  }
  // With XNNPACK, this build of XLA goes on multiplying by a large weight's old values after the
  // weight has been updated.
  xla_options = WithFlag(xla_options, "xla_cpu_use_xnnpack", hlo::option_override::kBoolField, 0);
  // XLA's default lets a maximum or a minimum drop a NaN, so a run that has diverged looks healthy.
  xla_options =
      WithFlag(xla_options, "xla_cpu_enable_fast_min_max", hlo::option_override::kBoolField, 0);

  const std::string module =
      rewrite::PreferNanInArgExtrema({args.program->code, args.program->code_size});
  if (build.Int(hlo::executable_build_options::kUseSpmdPartitioning) != 0) {
    hlo::Module parsed = hlo::Module::Parse(module);
    spmd::ApplyWorkarounds(parsed, spmd::FindRegions(parsed),
                           options.world_size * options.local_devices);
    // Between the devices of one process, XLA's own collectives work.
    args.executable = options.world_size == 1
                          ? CompileWithXla(args.client, parsed.Serialize(), xla_options)
                          : CompilePartition(args.client, parsed, xla_options, options);
    return;
  }
  BareGroups groups;
  const rewrite::Process process{options.rank, options.world_size,
                                 std::bind_front(&BareGroups::Connect, &groups)};
  rewrite::Rewritten rewritten;
  const bool rehearses = options.is_portable && rewrite::HasCollectives(module);
  if (rehearses) {
    rewritten = rewrite::RewriteOptimized(module, process, [&](const std::string& labelled) {
      return Optimize(args.client, labelled, xla_options);
    });
  } else {
    rewritten = rewrite::Rewrite(module, process);
  }
  args.executable =
      CompileRewritten(args.client, std::move(rewritten.module), rehearses, xla_options);
  if (rewritten.communicates) NoteGraph(args.executable, {true, std::move(groups)});
}

}  // namespace xla_coll::pjrt
