#include "xla/spmd/graph.h"

#include <gtest/gtest.h>

#include "core/error.h"
#include "support/modules.h"
#include "xla/hlo/schema.h"
#include "xla/spmd/regions.h"

namespace xla_coll::test {
namespace {

const TensorSpec kVector{DType::kF32, {4}};

uint64_t FingerprintOf(const char* name, int64_t first_id, const char* opcode, bool swaps) {
  hlo::Builder builder(name, first_id);
  hlo::Values operands = {builder.Parameter(kVector), builder.Parameter(kVector)};
  if (swaps) std::swap(operands[0], operands[1]);
  builder.Op(opcode, kVector, operands);
  return spmd::Fingerprint(hlo::Module::Parse(hlo::SerializeModule({builder.Finish()})));
}

TEST(Fingerprint, FollowsTheProgramAndNotItsNamesOrIds) {
  const uint64_t usual = FingerprintOf("one", 1, "subtract", false);
  EXPECT_EQ(FingerprintOf("other", 70, "subtract", false), usual);
  EXPECT_NE(FingerprintOf("one", 1, "divide", false), usual);
  EXPECT_NE(FingerprintOf("one", 1, "subtract", true), usual);
}

// A graph that passes a parameter through these custom calls, and then to our all-reduce.
hlo::Module ReducingAfter(const std::vector<std::string>& targets) {
  BareModule graph;
  const int64_t callee = graph.Include(lowering::LowerManual(
      {.kind = Kind::kAllReduce, .size = 2, .inputs = {kVector}}, {.device_groups = {{0, 1}}}));
  hlo::Builder& builder = graph.entry();
  const hlo::Value whole = builder.Parameter(kVector);
  hlo::Value value = whole;
  for (const std::string& target : targets) {
    value = builder.Op("custom-call", kVector, {value},
                       hlo::Message().Add(hlo::hlo_instruction::kCustomCallTarget, target));
  }
  builder.Tuple(
      {builder.TupleOp("call", {kVector}, std::array{value.id}, Calling({callee}))[0], whole});
  return hlo::Module::Parse(graph.Finish());
}

TEST(Regions, ACollectiveMustLieBetweenTheStartOfOneAndItsEnd) {
  EXPECT_EQ(spmd::CheckRegions(ReducingAfter({"SPMDFullToShardShape", "Other"})),
            (std::vector{true, false}));
  EXPECT_THROW(spmd::CheckRegions(ReducingAfter({"Sharding"})), ArgumentError);
  EXPECT_THROW(spmd::CheckRegions(ReducingAfter({"SPMDFullToShardShape", "SPMDShardToFullShape"})),
               ArgumentError);
}

}  // namespace
}  // namespace xla_coll::test
