// What only a group that spans hosts can get wrong.
#include <gtest/gtest.h>

#include <thread>

#include "support/calls.h"
#include "support/cluster.h"
#include "support/errors.h"
#include "support/submitted.h"
#include "support/trial.h"

namespace xla_coll::test {
namespace {

using comm::ChannelId;
using comm::Communicator;
namespace tuning = comm::tuning;

class SpanningGroups : public testing::TestWithParam<const char*> {
 protected:
  int size_ = static_cast<int>(std::strlen(GetParam()));
};

INSTANTIATE_TEST_SUITE_P(Hosts, SpanningGroups, testing::Values("012", "0011", "0112220"),
                         [](const auto& info) { return std::string(info.param); });

TEST_P(SpanningGroups, ASumHasTheSameBitsInEveryAlgorithm) {
  constexpr int64_t kCompared = 1000;
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    const auto bytes = static_cast<ptrdiff_t>(kCompared * Info(dtype).size);
    std::vector<Bytes> sums(size_);
    Cluster(GetParam()).Run([&](Communicator& communicator, GroupRank rank) {
      const auto leading = [&](Kind kind, int64_t count) {
        const Call call{.kind = kind, .size = size_, .inputs = {{dtype, {count}}}};
        Bytes input = Random(rank).Noise(bytes);
        input.resize(call.inputs[0].bytes());
        Bytes result = Exchange(communicator, call, {input})[0];
        result.resize(bytes);
        return WithCanonicalNans(dtype, result);
      };
      sums[rank] = leading(Kind::kAllReduce, kCompared);
      for (const int64_t count : {kCompared * size_, 10'000L * size_, 100'000L * size_}) {
        EXPECT_TRUE(leading(Kind::kAllReduce, count) == sums[rank]) << count;
        for (const Kind kind : {Kind::kReduceScatter, Kind::kReduce}) {
          EXPECT_TRUE(leading(kind, count) == sums[rank] || rank != 0) << count;
        }
      }
    });
    for (const Bytes& sum : sums) EXPECT_TRUE(sum == sums[0]);
  }
}

// Sums in place, which waits for nothing.
Submitted SubmitSum(Communicator& communicator, std::vector<int32_t>& values) {
  const Call call{.kind = Kind::kAllReduce,
                  .size = communicator.group().size(),
                  .inputs = {{DType::kS32, {std::ssize(values)}}}};
  const std::span bytes = std::as_writable_bytes(std::span(values));
  return {communicator, call, {bytes, bytes}};
}

TEST_P(SpanningGroups, QueuedCallsOfAllSizesSeeTheResultsOfEarlierOnes) {
  Cluster(GetParam()).Run([&](Communicator& communicator, GroupRank rank) {
    // Those that fit a cell, all cells, and none.
    std::vector<std::vector<int32_t>> tensors;
    for (int i = 0; i < 60; ++i)
      tensors.emplace_back(i == 50 ? 200'000 : i % 23 == 5 ? 9000 : 3, i);
    if (rank == 1) std::this_thread::sleep_for(Timeout(20));
    std::vector<Submitted> calls;
    for (int i = 0; i < 60; ++i) {
      calls.push_back(SubmitSum(communicator, tensors[i]));
      if (i % 19 == 3) calls.push_back(SubmitSum(communicator, tensors[i - 1]));
    }
    for (const Submitted& call : calls) call.Wait();
    for (int i = 0; i < 60; ++i) {
      EXPECT_TRUE(tensors[i] ==
                  std::vector(tensors[i].size(), i * size_ * (i % 19 == 2 && i < 59 ? size_ : 1)))
          << i;
    }
  });
}

TEST_P(SpanningGroups, AMismatchAmongQueuedCallsIsNamedAndNoLaterOneSucceeds) {
  Cluster(GetParam()).Run([&](Communicator& communicator, GroupRank rank) {
    std::vector<std::vector<int32_t>> tensors(4, {1, 1});
    if (rank == 1) tensors[1].push_back(1);
    std::vector<Submitted> calls;
    for (auto& tensor : tensors) calls.push_back(SubmitSum(communicator, tensor));
    calls[0].Wait();
    EXPECT_EQ(tensors[0], std::vector(2, size_));
    for (size_t later = 1; later < calls.size(); ++later) {
      EXPECT_CONTAINS(MessageOf<CommError>([&] { calls[later].Wait(); }), "the ranks disagree");
    }
  });
}

// A sanitizer ends the test if a transfer outlives its buffer.
TEST_P(SpanningGroups, AFailureInTheMiddleOfACallSparesTheOtherGroupsOfTheNetwork) {
  const auto networks = std::make_shared<Networks>(size_);
  Random random(1);
  for (const Kind kind : {Kind::kAllReduce, Kind::kAllToAll, Kind::kBroadcast, Kind::kAllGather}) {
    const Fabric group(GetParam(), {}, networks);
    const Trial trial(RandomCall(kind, size_, random, 2 * tuning::kBundleBytes), random.Next());
    const Timeout delay(random.Below(10));
    const auto errors = InParallel(size_, [&](int rank) {
      const auto communicator = group.Join(rank, kLongTimeout);
      EXPECT_EQ(trial.Run(*communicator), "");
      RunCall(*communicator, {.size = size_}, {});
      const std::jthread saboteur([&] {
        std::this_thread::sleep_for(delay);
        if (rank == 1) communicator->Abort("rank 1 gave up");
      });
      while (true) EXPECT_EQ(trial.Run(*communicator), "");
    });
    for (const std::string& error : errors) EXPECT_CONTAINS(error, "rank 1 gave up");
  }
  for (int rank = 0; rank < size_; ++rank) EXPECT_FALSE((*networks)[rank]->HasLostAnyPeer());
}

TEST(HugeCalls, FillTheWindowBetweenHosts) {
  const int64_t count = (tuning::kWindowBytes + 5 * tuning::kMiB) / 8 + 3;
  const TensorSpec whole{DType::kS32, {3 * count}};
  std::vector<Trial> trials;
  for (const Kind kind : {Kind::kAllReduce, Kind::kAllToAll, Kind::kBroadcast}) {
    trials.emplace_back(
        Call{.kind = kind, .size = 3, .peer = kind == Kind::kBroadcast, .inputs = {whole}}, 1);
  }
  Cluster("011").Run([&](Communicator& communicator, GroupRank) {
    for (const Trial& trial : trials) EXPECT_EQ(trial.Run(communicator), "");
  });
}

TEST(HugeCalls, ABroadcastAmongManyHostsTakesATree) {
  static_assert(tuning::kShortChainHosts < 10);
  const Trial trial({.kind = Kind::kBroadcast, .size = 11, .peer = 4, .inputs = {F32({400'000})}},
                    1);
  Cluster("01233456789").Run([&](Communicator& communicator, GroupRank) {
    EXPECT_EQ(trial.Run(communicator), "");
  });
}

TEST(NetworkFaults, ALostRankIsNamedWhileAnotherIsLate) {
  Cluster cluster("012");
  cluster.fabric().Cut(1);
  EXPECT_CONTAINS(MessageOf<CommError>([&] { RunCall(cluster[0], {.size = 3}, {}); }),
                  "rank 1 died");
}

}  // namespace
}  // namespace xla_coll::test
