#include "xla/rewrite/rewrite.h"

#include <gtest/gtest.h>

#include "core/limits.h"
#include "support/calls.h"
#include "support/errors.h"
#include "support/modules.h"
#include "xla/hlo/intent.h"
#include "xla/hlo/schema.h"
#include "xla/hlo/shape.h"

namespace xla_coll::test {
namespace {

using hlo::Message;
namespace field = hlo::hlo_instruction;

Message OnlyCustomCall(const rewrite::Rewritten& rewritten) {
  const auto calls = Find(rewritten.module, "custom-call");
  EXPECT_EQ(calls.size(), 1U);
  EXPECT_TRUE(rewritten.communicates);
  return calls.at(0);
}

Message OnlyCustomCall(const std::string& module, int rank) {
  return OnlyCustomCall(rewrite::Rewrite(module, FakeProcess(rank, 4)));
}

std::string GraphWith(const Call& call, int rank, bool is_portable = false,
                      const char* group = "g") {
  lowering::Target target = WholeWorld(4);
  target.group = group;
  target.rank = rank;
  target.is_portable = is_portable;
  return GraphCalling(lowering::Lower(call, target));
}

// A string among the attributes of the handler, unescaped.
std::string Attribute(const Message& custom_call, const std::string& name) {
  const std::string config(custom_call.Bytes(field::kBackendConfig));
  const size_t start = config.find(name + " = \"") + name.size() + 4;
  std::string text = config.substr(start, config.find('"', start) - start);
  for (size_t at = 0; (at = text.find('\\', at)) != std::string::npos; ++at) {
    text.replace(at, 3, 1, static_cast<char>(std::stoi(text.substr(at + 1, 2), nullptr, 16)));
  }
  return text;
}

TEST(RewritingIntent, EveryCallBecomesOneCustomCallWithTheSameSignature) {
  Random random(1);
  for (int kind = 0; kind < static_cast<int>(Kind::kBarrier); ++kind) {
    const Call call = RandomCall(static_cast<Kind>(kind), 4, random);
    SCOPED_TRACE(Serialize(call));
    const std::string module = GraphWith(call, 1);
    const Message custom_call = OnlyCustomCall(module, 1);
    EXPECT_EQ(custom_call.Bytes(field::kCustomCallTarget), rewrite::kHandlerName);
    EXPECT_EQ(custom_call.Int(field::kCustomCallHasSideEffect), 1);
    EXPECT_TRUE(ParseCall(Attribute(custom_call, "call")) == call);

    const Message after = Entry(rewrite::Rewrite(module, FakeProcess(1, 4)).module);
    const Message before = Entry(module);
    EXPECT_EQ(after.Int(hlo::hlo_computation::kId), before.Int(hlo::hlo_computation::kId));
    EXPECT_EQ(after.Bytes(hlo::hlo_computation::kProgramShape),
              before.Bytes(hlo::hlo_computation::kProgramShape));
  }
}

TEST(RewritingIntent, BuffersThatARankDoesNotTouchAreLeftOut) {
  const auto buffers = [](Kind kind, int rank) {
    const Call call{.kind = kind, .size = 4, .peer = 2, .inputs = {F32({4}), F32({8})}};
    const Message custom_call = OnlyCustomCall(GraphWith(call, rank), rank);
    return Cat(custom_call.Ints(field::kOperandIds).size() - 1, " in, ",
               Arrays(custom_call.Child(field::kShape)).size() - 1, " out");
  };
  EXPECT_EQ(buffers(Kind::kScatter, 2), "2 in, 2 out");
  EXPECT_EQ(buffers(Kind::kScatter, 0), "0 in, 2 out");
  EXPECT_EQ(buffers(Kind::kGather, 2), "2 in, 2 out");
  EXPECT_EQ(buffers(Kind::kGather, 0), "2 in, 0 out");
}

TEST(RewritingIntent, RanksWithTheSameRoleGetTheSameModule) {
  const auto rewritten = [](Kind kind, int rank) {
    const Call call{.kind = kind, .size = 4, .inputs = {F32({4})}};
    return rewrite::Rewrite(GraphWith(call, rank), FakeProcess(rank, 4)).module;
  };
  EXPECT_TRUE(rewritten(Kind::kAllGather, 0) == rewritten(Kind::kAllGather, 3));
  EXPECT_TRUE(rewritten(Kind::kScatter, 1) == rewritten(Kind::kScatter, 3));
}

TEST(RewritingIntent, AnyGroupNameSurvivesQuoting) {
  const char* group = "a\", b = \\\n\xC3\xA9";
  const std::string module = GraphWith({.kind = Kind::kAllReduce, .size = 4}, 0, false, group);
  EXPECT_EQ(Attribute(OnlyCustomCall(module, 0), "group"), group);
}

// The Python tests have XLA as the first stage.
TEST(RewritingOptimized, AnInstructionKeepsTheGroupAndTheCallThatItCameFrom) {
  const auto rewritten = [](const Call& call, int rank) {
    const auto result = rewrite::RewriteOptimized(GraphWith(call, rank, true), FakeProcess(rank, 4),
                                                  std::identity());
    const Message custom_call = Find(result.module, "custom-call").back();  // after any header
    EXPECT_EQ(Attribute(custom_call, "group"), "g");
    EXPECT_TRUE(ParseCall(Attribute(custom_call, "origin")) == call);
    return ParseCall(Attribute(custom_call, "call"));
  };
  EXPECT_EQ(rewritten({.kind = Kind::kScatter, .size = 4, .inputs = {F32({4})}}, 1).kind,
            Kind::kReduceScatter);
  const Call send{.kind = Kind::kSend, .size = 4, .peer = 3, .inputs = {F32({4})}};
  EXPECT_TRUE(rewritten(send, 1) == send);
  const Call receive{.kind = Kind::kRecv, .size = 4, .peer = 1, .like = {F32({4})}};
  EXPECT_TRUE(rewritten(receive, 3) == receive);
}

class RewritingBare : public testing::Test {
 protected:
  hlo::Value Add(const char* opcode, Message fields, Dims dims = {4, 8}) {
    return module_.entry().Op(opcode, F32(std::move(dims)), {input_}, std::move(fields));
  }
  std::string Rewritten() { return rewrite::Rewrite(module_.Finish(), FakeProcess(1, 4)).module; }
  Call RewrittenCall() { return ParseCall(Attribute(OnlyCustomCall(module_.Finish(), 1), "call")); }

  // A chain of computations, each of which calls the one before, and of which the entry is last.
  void Nest(int depth) {
    Message fields;
    for (int level = 1; level < depth; ++level) {
      fields = Calling({module_.Define([&](hlo::Builder& builder) {
        builder.Op(level == 1 ? "negate" : "call", F32({}), {builder.Parameter(F32({}))}, fields);
      })});
    }
    Add("call", fields);
  }

  BareModule module_;
  const hlo::Value input_ = module_.entry().Parameter(F32({4, 8}));
};

TEST_F(RewritingBare, AModuleWithoutCollectivesKeepsItsComputations) {
  Add("negate", Message().Add(1000, "a field of some later XLA"));
  const std::string module = module_.Finish();
  const rewrite::Rewritten rewritten = rewrite::Rewrite(module, FakeProcess(0, 1));
  EXPECT_FALSE(rewritten.communicates);
  EXPECT_EQ(Find(rewritten.module, "negate").at(0).Serialize(),
            Find(module, "negate").at(0).Serialize());
}

TEST_F(RewritingBare, ACollectiveUsesTheGroupOfThisRank) {
  Add("all-reduce", WithGroups(module_.ReducingBy("add"), {{0, 2}, {3, 1}}));
  const rewrite::Rewritten rewritten = rewrite::Rewrite(module_.Finish(), FakeProcess(1, 4));
  const Message custom_call = OnlyCustomCall(rewritten);
  EXPECT_EQ(Attribute(custom_call, "group"), "3 1");
  EXPECT_EQ(custom_call.Ints(field::kOperandIds).at(0), input_.id);
  EXPECT_FALSE(custom_call.Has(field::kCalledComputationIds));
}

TEST_F(RewritingBare, AnOptimizedCollectiveIsDescribedAsItLiesInMemory) {
  const auto column_major = [](Dims dims) {
    return hlo::ArrayShape(F32(std::move(dims)))
        .Set(hlo::shape::kLayout, Message().AddAll(hlo::layout::kMinorToMajor, Dims{0, 1}));
  };
  hlo::Builder& entry = module_.entry();
  entry.Emit("all-gather", column_major({8, 3}), {entry.Parameter(column_major({2, 3}))},
             Message().Add(field::kDimensions, 0));
  const Message custom_call = OnlyCustomCall(
      rewrite::RewriteOptimized(module_.Finish(), FakeProcess(1, 4), std::identity()));
  Call call = ParseCall(Attribute(custom_call, "call"));
  EXPECT_NE(std::exchange(call.tag, 0), 0) << "peers must be able to tell it from a row-major one";
  EXPECT_EQ(
      Serialize(call),
      Serialize(
          {.kind = Kind::kAllGather, .size = 4, .concat_dim = 1, .inputs = {F32({3, 2, 1})}}));
}

TEST_F(RewritingBare, NoGroupsMeansAllReplicas) {
  Add("reduce-scatter", module_.ReducingBy("maximum").Add(field::kDimensions, 1), {4, 2});
  EXPECT_EQ(Serialize(RewrittenCall()), Serialize({.kind = Kind::kReduceScatter,
                                                   .size = 4,
                                                   .reduction = Reduction::kMax,
                                                   .split_dim = 1,
                                                   .inputs = {input_.spec}}));
}

TEST_F(RewritingBare, GroupsAreAlsoReadFromTheDeviceList) {
  const Message list = Message().Add(hlo::collective_device_list::kReplicaGroups,
                                     Message().AddAll(hlo::replica_group::kReplicaIds, Dims{1, 2}));
  Add("all-gather", Message().Add(field::kDimensions, 0).Add(field::kCollectiveDeviceList, list),
      {8, 8});
  EXPECT_EQ(RewrittenCall().size, 2);
}

TEST_F(RewritingBare, TheTupleFormOfAllToAllHasAnOperandForEachRank) {
  module_.entry().TupleOp("all-to-all", std::vector(4, input_.spec), Dims(4, input_.id));
  EXPECT_EQ(RewrittenCall().kind, Kind::kAllToAllUneven);
}

TEST_F(RewritingBare, APermuteKeepsItsPairs) {
  Add("collective-permute",
      Message().Add(field::kSourceTargetPairs, Message().Add(hlo::source_target::kSource, 3)));
  const Call call = RewrittenCall();
  EXPECT_EQ(call.sources, std::vector{3});
  EXPECT_EQ(call.targets, std::vector{0});
}

TEST_F(RewritingBare, DataChainsIndependentCollectivesAlsoThroughCallsLoopsAndBranches) {
  const Message summing = module_.ReducingBy("add");
  const auto define = [&](const char* opcode, const Message& fields) {
    return module_.Define([&](hlo::Builder& builder) {
      builder.Op(opcode, input_.spec, {builder.Parameter(input_.spec)}, fields);
    });
  };
  const int64_t loud = define("all-reduce", summing);
  const int64_t silent = define("negate", {});
  Add("all-reduce", summing);
  const hlo::Value bystander = Add("call", Calling({silent}));
  Add("call", Calling({loud}));
  Add("while", Calling({loud, silent}));
  module_.entry().Op("conditional", input_.spec, {input_, input_, input_}, Calling({silent, loud}));
  Add("all-reduce", summing);

  const std::string rewritten = Rewritten();
  std::vector<Message> chain;
  for (const Message& each : Entry(rewritten).Children(hlo::hlo_computation::kInstructions)) {
    if (each.Int(field::kId) == bystander.id) {
      EXPECT_FALSE(Feeds(rewritten, chain.back(), each));
    } else if (each.Has(field::kCalledComputationIds) || each.Has(field::kCustomCallTarget)) {
      chain.push_back(each);
    }
  }
  ASSERT_EQ(chain.size(), 5U);
  for (size_t i = 1; i < chain.size(); ++i) EXPECT_TRUE(Feeds(rewritten, chain[i - 1], chain[i]));
}

TEST(RewritingTokens, TheChainStartsAtTheMarkedArgumentOfWhichThereIsOne) {
  for (const int marks : {1, 2}) {
    BareModule module;
    const int64_t mark = module.Include(lowering::LowerFirstTokenMark());
    hlo::Builder& entry = module.entry();
    const hlo::Value data = entry.Parameter(F32({2}));
    for (int i = 0; i < marks; ++i) {
      const hlo::Value token = entry.Parameter(hlo::TokenSpec());
      entry.TupleOp("call", {token.spec}, Dims(2, token.id), Calling({mark}));
    }
    entry.Op("all-reduce", data.spec, {data}, module.ReducingBy("add"));
    const std::string graph = module.Finish();
    if (marks == 1) {
      EXPECT_EQ(OnlyCustomCall(graph, 0).Ints(field::kOperandIds), (Dims{data.id, data.id + 1}));
    } else {
      EXPECT_REFUSED(OnlyCustomCall(graph, 0), "twice or out of order");
    }
  }
}

TEST_F(RewritingBare, RefusesACollectiveThatNoTokenCanReach) {
  const Message summing = module_.ReducingBy("add");
  Add("map", Calling({module_.Define([&](hlo::Builder& builder) {
        builder.Op("all-reduce", F32({}), {builder.Parameter(F32({}))}, summing);
      })}));
  EXPECT_REFUSED(Rewritten(), "inside the HLO instruction map");
}

TEST_F(RewritingBare, RefusesInstructionsThatItCannotRun) {
  Add("all-reduce-start", module_.ReducingBy("add"));
  EXPECT_REFUSED(Rewritten(), "cannot run the HLO instruction all-reduce-start");
}

TEST_F(RewritingBare, RefusesAnUnknownReduction) {
  Add("all-reduce", module_.ReducingBy("subtract"));
  EXPECT_REFUSED(Rewritten(), "cannot reduce by that computation");
}

TEST_F(RewritingBare, RefusesGroupsThatLackThisRank) {
  Add("all-reduce", WithGroups(module_.ReducingBy("add"), {{0, 2}}));
  EXPECT_REFUSED(Rewritten(), "no replica group of a collective has rank 1");
}

TEST_F(RewritingBare, RefusesAReplicaOutsideTheWorld) {
  Add("all-reduce", WithGroups(module_.ReducingBy("add"), {{1, 4}}));
  EXPECT_REFUSED(Rewritten(), "names replica 4, but there are 4");
}

TEST_F(RewritingBare, RefusesAReplicaThatIsNamedTwice) {
  Add("all-reduce", WithGroups(module_.ReducingBy("add"), {{0, 1}, {0, 2}}));
  EXPECT_REFUSED(Rewritten(), "name replica 0 twice");
}

TEST_F(RewritingBare, RefusesAnOperandThatDoesNotExist) {
  module_.entry().Op("all-reduce", input_.spec, {{999, input_.spec}}, module_.ReducingBy("add"));
  EXPECT_REFUSED(Rewritten(), "there is no instruction 999");
}

TEST_F(RewritingBare, RefusesAComputationThatIsNotDefinedYet) {
  Add("call", Calling({999}));
  EXPECT_REFUSED(Rewritten(), "called before it is defined");
}

TEST_F(RewritingBare, AcceptsNestingUpToTheLimit) {
  Nest(kMaxModuleNesting);
  EXPECT_NO_THROW(Rewritten());
}

TEST_F(RewritingBare, RefusesNestingPastTheLimit) {
  Nest(kMaxModuleNesting + 1);
  EXPECT_REFUSED(Rewritten(), "nest deeper than the limit");
}

}  // namespace
}  // namespace xla_coll::test
