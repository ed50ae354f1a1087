// The structure of the lowered modules. The Python tests run them on stock XLA.
#include "xla/lowering/lower.h"

#include <gtest/gtest.h>

#include <set>

#include "support/calls.h"
#include "support/errors.h"
#include "support/modules.h"
#include "xla/hlo/intent.h"
#include "xla/hlo/module.h"
#include "xla/hlo/schema.h"

namespace xla_coll::test {
namespace {

using hlo::Message;
namespace field = hlo::hlo_instruction;

std::string Lowered(const Call& call) { return lowering::Lower(call, WholeWorld(call.size)); }

std::vector<size_t> OperandCounts(const std::string& module, const char* opcode) {
  std::vector<size_t> counts;
  for (const Message& each : Find(module, opcode)) {
    counts.push_back(each.Ints(field::kOperandIds).size());
  }
  return counts;
}

TEST(Lowering, AListIsOneVariadicInstructionWithNoConcatenateOrSlice) {
  for (const auto& [kind, opcode] : {std::pair(Kind::kAllGather, "all-gather"),
                                     {Kind::kReduceScatter, "reduce-scatter"},
                                     {Kind::kAllReduce, "all-reduce"},
                                     {Kind::kBroadcast, "all-reduce"},
                                     {Kind::kReduce, "all-reduce"},
                                     {Kind::kGather, "all-gather"},
                                     {Kind::kScatter, "reduce-scatter"}}) {
    for (const int64_t dim : {0, -1}) {
      SCOPED_TRACE(Cat(Info(kind).name, " along ", dim));
      const std::string module = Lowered({.kind = kind,
                                          .size = 2,
                                          .split_dim = dim,
                                          .concat_dim = dim,
                                          .inputs = {F32({4}), F32({2, 6}), F32({2, 3, 8})}});
      EXPECT_EQ(OperandCounts(module, opcode), std::vector<size_t>{4});  // one is for the token
      EXPECT_TRUE(Find(module, "concatenate").empty());
      EXPECT_TRUE(Find(module, "slice").empty());
    }
  }
}

TEST(Lowering, MixedDTypesTakeOneInstructionEachAndEmptyTensorsNone) {
  const std::string module =
      Lowered({.kind = Kind::kAllGather,
               .size = 2,
               .inputs = {F32({4}), {DType::kS8, {1}}, F32({0}), F32({}), {DType::kF64, {0}}}});
  EXPECT_EQ(OperandCounts(module, "all-gather"), (std::vector<size_t>{2, 3}));
}

TEST(Lowering, AnAllToAllOfAListIsOneExchange) {
  const std::string module =
      Lowered({.kind = Kind::kAllToAll, .size = 2, .inputs = {F32({4}), F32({2, 6})}});
  EXPECT_EQ(OperandCounts(module, "all-to-all"), std::vector<size_t>{1});
}

TEST(Lowering, GatheredDataGoesStraightFromTheParameterToTheResult) {
  const std::string module = Lowered({.kind = Kind::kAllGather, .size = 2, .inputs = {F32({4})}});
  std::vector<std::string> opcodes;
  for (const Message& each : Entry(module).Children(hlo::hlo_computation::kInstructions)) {
    const Dims dims = Arrays(each.Child(field::kShape))[0].dims;
    if (Product(dims) >= 4) opcodes.emplace_back(each.Bytes(field::kOpcode));
  }
  EXPECT_EQ(Join(opcodes), "parameter, all-gather, get-tuple-element, tuple");
}

TEST(Lowering, TheTokenRunsThroughEveryCollectiveInstructionInTurn) {
  Random random(3);
  for (int repeat = 0; repeat < 130; ++repeat) {
    const auto kind = static_cast<Kind>(repeat % static_cast<int>(Kind::kBarrier));
    const Call call = RandomCall(kind, 1 + random.Below(4), random);
    if (call.peer == kAnySource) continue;
    SCOPED_TRACE(Serialize(call));
    const std::string module = Lowered(call);
    const hlo::Computation entry(Entry(module));
    const Message* previous = &entry.instructions().at(call.inputs.size());
    for (const Message& each : entry.instructions()) {
      if (!rewrite::IsCollective(each)) continue;
      EXPECT_TRUE(Feeds(module, *previous, each));
      previous = &each;
    }
    EXPECT_TRUE(Feeds(module, *previous, entry.Find(entry.root().Ints(field::kOperandIds).back())));
    EXPECT_EQ(lowering::HasInstructions(call), rewrite::HasCollectives(module));
  }
}

TEST(Lowering, WideIntegersAndComplexNumbersTravelAs32BitWords) {
  const auto carrier = [](Kind kind, DType dtype, const char* opcode) {
    const std::string module = Lowered({.kind = kind, .size = 2, .inputs = {{dtype, {4}}}});
    return Cat(Arrays(Find(module, opcode).at(0).Child(field::kShape))[0]);
  };
  EXPECT_EQ(carrier(Kind::kAllGather, DType::kS64, "all-gather"), "uint32[16]");
  EXPECT_EQ(carrier(Kind::kBroadcast, DType::kU64, "all-reduce"), "uint32[8]");
  EXPECT_EQ(carrier(Kind::kAllReduce, DType::kC64, "all-reduce"), "float32[8]");
  EXPECT_EQ(carrier(Kind::kAllReduce, DType::kS64, "all-reduce"), "int64[4]");
  EXPECT_EQ(carrier(Kind::kBroadcast, DType::kF64, "collective-permute"), "float64[4]");
}

TEST(Lowering, BroadcastSumsBitsAndHalfTypesSumAsFloat32) {
  const auto summed = [](Kind kind) {
    const std::string module = Lowered({.kind = kind, .size = 2, .inputs = {{DType::kBF16, {4}}}});
    return Arrays(Find(module, "all-reduce").at(0).Child(field::kShape))[0].dtype;
  };
  EXPECT_EQ(summed(Kind::kBroadcast), DType::kU16);
  EXPECT_EQ(summed(Kind::kAllReduce), DType::kF32);
}

TEST(Lowering, EveryModuleIsWellFormedAndCarriesItsIntent) {
  Random random(1);
  for (int repeat = 0; repeat < 65; ++repeat) {
    const auto kind = static_cast<Kind>(repeat % static_cast<int>(Kind::kBarrier));
    const Call call = RandomCall(kind, 1 + random.Below(4), random);
    SCOPED_TRACE(Serialize(call));
    const Message entry = Entry(Lowered(call));
    const auto instructions = entry.Children(hlo::hlo_computation::kInstructions);

    std::set<int64_t> defined;
    for (const Message& each : instructions) {
      for (const int64_t id : each.Ints(field::kOperandIds)) ASSERT_TRUE(defined.contains(id));
      ASSERT_TRUE(defined.insert(each.Int(field::kId)).second);
    }
    const Message& root = instructions.back();
    EXPECT_EQ(entry.Int(hlo::hlo_computation::kRootId), root.Int(field::kId));
    std::vector<TensorSpec> results = Results(call);
    results.push_back(hlo::TokenSpec());
    EXPECT_EQ(Arrays(root.Child(field::kShape)), results);
    EXPECT_TRUE(hlo::ReadIntent(root).value().call == call);
  }
}

TEST(Lowering, ACollectiveIsTheSameModuleOnEveryRank) {
  Random random(2);
  lowering::Target last = WholeWorld(3);
  last.rank = 2;
  for (const Kind kind : kCollectives) {
    const Call call = RandomCall(kind, 3, random);
    EXPECT_TRUE(lowering::Lower(call, last) == Lowered(call)) << Serialize(call);
  }
}

TEST(Lowering, ASubgroupKeepsItsOrderAndOtherReplicasFillUp) {
  const lowering::Target target{.replicas = {4, 1}, .replica_count = 6};
  const std::string module =
      lowering::Lower({.kind = Kind::kAllGather, .size = 2, .inputs = {F32({1})}}, target);
  std::vector<Dims> groups;
  for (const Message& group : Find(module, "all-gather").at(0).Children(field::kReplicaGroups)) {
    groups.push_back(group.Ints(hlo::replica_group::kReplicaIds));
  }
  EXPECT_EQ(groups, (std::vector<Dims>{{4, 1}, {0, 2}, {3, 5}}));
}

TEST(Lowering, ASendAndItsReceiveAreTheSamePairOfReplicas) {
  lowering::Target target{.replicas = {4, 1}, .replica_count = 6};
  for (const Call& call : {Call{.kind = Kind::kSend, .size = 2, .peer = 1, .inputs = {F32({3})}},
                           Call{.kind = Kind::kRecv, .size = 2, .peer = 0, .like = {F32({3})}}}) {
    target.rank = 1 - call.peer;
    const auto pairs = Find(lowering::Lower(call, target), "collective-permute")
                           .at(0)
                           .Children(field::kSourceTargetPairs);
    ASSERT_EQ(pairs.size(), 1U);
    EXPECT_EQ(pairs[0].Int(hlo::source_target::kSource), 4);
    EXPECT_EQ(pairs[0].Int(hlo::source_target::kTarget), 1);
  }
}

std::vector<Message> Collectives(const Call& call, const lowering::Target& target) {
  std::vector<Message> found =
      hlo::Computation(Entry(lowering::Lower(call, target))).instructions();
  std::erase_if(found, std::not_fn(rewrite::IsCollective));
  return found;
}

TEST(Lowering, ByDefaultNothingIsPinnedAndNoArrayHasALayoutToDisagreeOn) {
  Random random(4);
  for (int repeat = 0; repeat < 130; ++repeat) {
    const auto kind = static_cast<Kind>(repeat % static_cast<int>(Kind::kBarrier));
    const Call call = RandomCall(kind, 1 + random.Below(4), random);
    SCOPED_TRACE(Serialize(call));
    for (const Message& each : Collectives(call, WholeWorld(call.size))) {
      EXPECT_EQ(each.Int(field::kConstrainLayout), 0);
      for (const TensorSpec& array : Arrays(each.Child(field::kShape))) {
        EXPECT_LE(array.dims.size(), 1U);
      }
    }
  }
}

TEST(Lowering, PinLayoutPinsEveryInstructionThatCanBe) {
  lowering::Target target = WholeWorld(2);
  target.pin_layout = true;
  for (const Kind kind : {Kind::kAllGather, Kind::kReduceScatter, Kind::kAllToAll, Kind::kAllReduce,
                          Kind::kBroadcast, Kind::kScatter, Kind::kGather, Kind::kReduce}) {
    const auto found = Collectives({.kind = kind, .size = 2, .inputs = {F32({2, 2})}}, target);
    ASSERT_EQ(found.size(), 1U);
    EXPECT_EQ(found[0].Int(field::kConstrainLayout), 1) << Info(kind).name;
    EXPECT_EQ(Arrays(found[0].Child(field::kShape))[0].dims.size(),
              kind == Kind::kAllToAll ? 1 : 2);
  }
}

TEST(Lowering, ADeviceThatReducesInFloat32IsGivenNoIntegersToReduce) {
  Random random(5);
  for (int repeat = 0; repeat < 260; ++repeat) {
    const auto kind = static_cast<Kind>(repeat % static_cast<int>(Kind::kBarrier));
    const Call call = RandomCall(kind, 1 + random.Below(4), random);
    SCOPED_TRACE(Serialize(call));
    lowering::Target target = WholeWorld(call.size);
    target.reduces_in_float32 = true;
    const std::string module = lowering::Lower(call, target);
    for (const char* opcode : {"all-reduce", "reduce-scatter", "reduce"}) {
      for (const Message& each : Find(module, opcode)) {
        EXPECT_NE(Info(Arrays(each.Child(field::kShape))[0].dtype).category, Category::kInteger);
      }
    }
  }
}

TEST(Lowering, WhatOnlyOurRuntimeCanRunIsRefusedByName) {
  lowering::Target target = WholeWorld(3);
  target.replica_count = 4;
  EXPECT_NO_THROW(lowering::RequirePortable({.kind = Kind::kAllReduce, .size = 3}, target));
  EXPECT_REFUSED(lowering::RequirePortable({.kind = Kind::kAllGather, .size = 3}, target),
                 "a group of 3 ranks does not divide the 4 replicas");
  EXPECT_REFUSED(
      lowering::RequirePortable({.kind = Kind::kRecv, .size = 3, .peer = kAnySource}, target),
      "any source");
  EXPECT_REFUSED(lowering::RequirePortable({.kind = Kind::kSend, .size = 3}, target), "to itself");
}

}  // namespace
}  // namespace xla_coll::test
