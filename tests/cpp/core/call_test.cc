#include "core/call.h"

#include <gtest/gtest.h>

#include "core/limits.h"
#include "support/calls.h"
#include "support/errors.h"

namespace xla_coll::test {
namespace {

std::string Refusal(const Call& call) {
  return MessageOf<ArgumentError>([&] { Validate(call, "op"); });
}

TEST(DTypes, EachRowStandsAtItsIndexAndHasItsOwnNames) {
  for (const DTypeInfo& info : kDTypes) {
    EXPECT_EQ(&Info(info.dtype), &info);
    EXPECT_EQ(FindDType(&DTypeInfo::name, info.name), info.dtype);
    EXPECT_EQ(FindDType(&DTypeInfo::xla_name, info.xla_name), info.dtype);
    EXPECT_EQ(FindDType(&DTypeInfo::xla_type, info.xla_type), info.dtype);
  }
}

TEST(CallResults, NegativeDimsCountFromTheBackOfEachTensor) {
  const Call call{.kind = Kind::kAllToAll,
                  .size = 2,
                  .split_dim = -1,
                  .concat_dim = 0,
                  .inputs = {F32({3, 4}), F32({1, 5, 6})}};
  EXPECT_EQ(Results(call), (std::vector{F32({6, 2}), F32({2, 5, 3})}));
}

TEST(CallResults, GatheredScalarsStackIntoAVector) {
  EXPECT_EQ(Results({.kind = Kind::kAllGather, .size = 3, .inputs = {F32({})}})[0], F32({3}));
}

TEST(CallValidation, NamesASizeThatTheGroupDoesNotDivide) {
  EXPECT_EQ(Refusal({.kind = Kind::kReduceScatter, .size = 3, .inputs = {F32({3}), F32({4, 6})}}),
            "op: inputs[1] has shape [4, 6], whose dim 0 is not divisible by the group's 3 ranks");
}

TEST(CallValidation, RefusesDimsThatATensorLacks) {
  for (const int64_t dim : {int64_t{2}, int64_t{-3}, INT64_MIN, INT64_MAX}) {
    EXPECT_CONTAINS(Refusal({.kind = Kind::kAllGather, .concat_dim = dim, .inputs = {F32({4, 5})}}),
                    Cat("dim is ", dim, ", but inputs[0] has shape [4, 5]"));
  }
  EXPECT_CONTAINS(Refusal({.kind = Kind::kScatter, .inputs = {F32({})}}), "is 0-d");
}

TEST(CallValidation, RefusesReductionsThatADTypeLacks) {
  EXPECT_FALSE(IsDefined(Reduction::kBand, DType::kF32));
  EXPECT_FALSE(IsDefined(Reduction::kAvg, DType::kBool));
  EXPECT_FALSE(IsDefined(Reduction::kMin, DType::kC64));
  EXPECT_FALSE(IsDefined(Reduction::kSum, DType::kF8E5M2));
  EXPECT_TRUE(IsDefined(Reduction::kBxor, DType::kBool));
  EXPECT_TRUE(IsDefined(Reduction::kAvg, DType::kS8));
  EXPECT_TRUE(IsDefined(Reduction::kProduct, DType::kC128));
}

TEST(CallValidation, AllowsAnySourceOnlyForAReceive) {
  EXPECT_NO_THROW(Validate({.kind = Kind::kRecv, .size = 2, .peer = kAnySource}, "op"));
  EXPECT_CONTAINS(Refusal({.kind = Kind::kSend, .size = 2, .peer = kAnySource}), "dst is -1");
  EXPECT_CONTAINS(Refusal({.kind = Kind::kBroadcast, .size = 2, .peer = 2}),
                  "root is 2, but the group has ranks 0 to 1");
}

TEST(CallValidation, RefusesPairsThatAreNoPermutation) {
  const auto refusal = [](std::vector<GroupRank> sources, std::vector<GroupRank> targets) {
    return Refusal({.kind = Kind::kPermute, .size = 3, .sources = sources, .targets = targets});
  };
  EXPECT_CONTAINS(refusal({0, 1}, {1}), "sources has 2 ranks, but targets has 1");
  EXPECT_CONTAINS(refusal({0, 1}, {2, 2}), "targets names rank 2 twice");
  EXPECT_CONTAINS(refusal({3}, {0}), "an entry of sources is 3");
}

TEST(CallValidation, AnUnevenAllToAllNeedsATensorOfOneDTypeForEachRank) {
  Call call{.kind = Kind::kAllToAllUneven, .size = 2, .inputs = {F32({1}), F32({2})}};
  EXPECT_CONTAINS(Refusal(call), "outputs has 0 tensors");
  call.like = {F32({1}), {DType::kS32, {1}}};
  EXPECT_CONTAINS(Refusal(call), "outputs[1] has dtype int32");
}

TEST(CallValidation, ARaggedAllToAllNeedsRowsAndCountsForEachRank) {
  const auto refusal = [](std::vector<TensorSpec> inputs) {
    return Refusal({.kind = Kind::kAllToAllRagged, .size = 2, .inputs = inputs});
  };
  EXPECT_CONTAINS(refusal({F32({2, 4})}), "must be [rows, counts]");
  EXPECT_CONTAINS(refusal({F32({3, 4}), {DType::kS32, {2}}}), "rows has shape [3, 4]");
  EXPECT_CONTAINS(refusal({F32({2, 4}), F32({2})}), "counts is float32[2]");
}

TEST(CallValidation, RefusesWhatIsPastTheLimitsWithoutOverflowing) {
  const auto refusal = [](std::vector<TensorSpec> inputs) {
    return Refusal({.kind = Kind::kAllGather, .inputs = inputs});
  };
  EXPECT_CONTAINS(Refusal({.size = kMaxRanks + 1}), "the limit is");
  EXPECT_CONTAINS(refusal(std::vector(kMaxTensorsPerCall + 1, F32({}))), "tensors; the limit is");
  EXPECT_CONTAINS(refusal({F32(Dims(kMaxDims + 1, 1))}), "dims");
  EXPECT_CONTAINS(refusal({F32({-1})}), "negative size");
  EXPECT_CONTAINS(refusal({F32({int64_t{1} << 32, int64_t{1} << 32})}), "GiB per call");
  EXPECT_CONTAINS(refusal({F32({0, INT64_MAX, INT64_MAX})}), "GiB per call");
}

TEST(CallText, SurvivesARoundTrip) {
  Random random(1);
  for (int repeat = 0; repeat < 300; ++repeat) {
    const auto kind = static_cast<Kind>(repeat % static_cast<int>(Kind::kBarrier));
    Call call = RandomCall(kind, 1 + random.Below(5), random);
    call.tag = random.Below(100) - 50;
    EXPECT_TRUE(ParseCall(Serialize(call)) == call) << Serialize(call);
  }
}

// Compiled graphs hold this text, and a persistent cache keeps them.
TEST(CallText, HasAFixedForm) {
  EXPECT_EQ(Serialize({.kind = Kind::kReduce,
                       .size = 4,
                       .reduction = Reduction::kMax,
                       .peer = 3,
                       .inputs = {F32({2, 5}), {DType::kBool, {}}}}),
            "reduce 4 max 3 0 0 0 0 0 2 f32 2 2 5 pred 0 0");
}

TEST(CallText, IsRefusedWhenCutOffUnknownOrInvalid) {
  const std::string text = Serialize({.kind = Kind::kAllGather, .inputs = {F32({2, 5})}});
  for (size_t size = 0; size < text.size(); ++size) {
    EXPECT_THROW(ParseCall(text.substr(0, size)), ArgumentError) << size;
  }
  EXPECT_REFUSED(ParseCall("all_scatter 1 sum 0 0 0 0 0 0 0 0"), "unknown name");
  EXPECT_REFUSED(ParseCall("permute 1 sum 0 0 0 0 18446744073709551615 0"), "cut off");
  EXPECT_REFUSED(ParseCall("all_gather 0 sum 0 0 0 0 0 0 0 0"), "the group has 0 ranks");
}

}  // namespace
}  // namespace xla_coll::test
