#include <gtest/gtest.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <iterator>

#include "comm/process/interrupt.h"
#include "support/calls.h"
#include "support/cluster.h"
#include "support/errors.h"
#include "support/trial.h"

namespace xla_coll::test {
namespace {

using comm::Communicator;

void Barrier(Communicator& communicator) {
  RunCall(communicator, {.size = communicator.group().size()}, {});
}

// Four ranks, whose global ranks are 10 to 13.
class Faults : public testing::TestWithParam<const char*> {
 protected:
  // The last rank makes the odd call. All must get the returned cause, and no result.
  std::string Disagree(Call usual, Call odd) {
    usual.size = odd.size = 4;
    const auto errors = cluster_.Errors([&](Communicator& communicator, GroupRank rank) {
      const Call& call = rank == 3 ? odd : usual;
      std::vector<Bytes> tensors;
      for (const TensorSpec& spec : call.inputs) tensors.emplace_back(spec.bytes(), std::byte{1});
      for (const TensorSpec& spec : Results(call)) tensors.emplace_back(spec.bytes());
      const std::vector<Bytes> before = tensors;
      std::vector<std::byte*> buffers;
      for (Bytes& tensor : tensors) buffers.push_back(tensor.data());
      const auto error = MessageOf<CommError>([&] { RunCall(communicator, call, buffers); });
      EXPECT_TRUE(tensors == before);
      throw CommError(error);
    });
    const std::string cause = errors[0].substr(errors[0].find("the ranks disagree"));
    for (const std::string& error : errors) EXPECT_CONTAINS(error, cause);
    return cause;
  }

  std::vector<std::string> BarrierWithout(GroupRank absent) {
    auto errors = cluster_.Errors([&](Communicator& communicator, GroupRank rank) {
      if (rank != absent) Barrier(communicator);
    });
    errors.erase(errors.begin() + absent);
    return errors;
  }

  Cluster cluster_{GetParam(), {10, 11, 12, 13}};
};

INSTANTIATE_TEST_SUITE_P(Hosts, Faults, testing::Values("0000", "0011", "0123"),
                         [](const auto& info) { return std::string(info.param); });

TEST_P(Faults, LargeCallsThatDisagreeWriteNothingThoughTheyHaveBegunToSend) {
  for (const Kind kind : {Kind::kAllGather, Kind::kAllToAll, Kind::kAllReduce, Kind::kBroadcast}) {
    for (const int64_t odd : {4, 60'000, 800'000}) {
      Cluster(GetParam()).Run([&](Communicator& communicator, GroupRank rank) {
        const Call call{.kind = kind, .size = 4, .inputs = {F32({rank == 3 ? odd : 400'000})}};
        Bytes input(call.inputs[0].bytes(), std::byte{1});
        Bytes result(Results(call)[0].bytes());
        const std::vector buffers = {input.data(), result.data()};
        EXPECT_CONTAINS(MessageOf<CommError>([&] { RunCall(communicator, call, buffers); }),
                        "the ranks disagree");
        EXPECT_TRUE(result == Bytes(result.size()));
      });
    }
  }
}

TEST_P(Faults, DifferentOpsAreNamed) {
  EXPECT_CONTAINS(Disagree({.kind = Kind::kReduceScatter, .inputs = {F32({8})}},
                           {.kind = Kind::kAllGather, .inputs = {F32({8})}}),
                  "ranks 10, 11, 12 called reduce_scatter(float32[8], op=sum) splitting dim 0; "
                  "rank 13 called all_gather(float32[8]) joining dim 0");
}

TEST_P(Faults, DifferentShapesOfEqualBytesAreNamedWithTheirIndex) {
  const auto error = Disagree({.kind = Kind::kAllReduce, .inputs = {F32({1}), F32({2, 3})}},
                              {.kind = Kind::kAllReduce, .inputs = {F32({1}), F32({3, 2})}});
  EXPECT_CONTAINS(error, "inputs[1] of float32[2,3]");
  EXPECT_CONTAINS(error, "inputs[1] of float32[3,2]");
}

TEST_P(Faults, DifferentRootsAreNamed) {
  EXPECT_CONTAINS(Disagree({.kind = Kind::kBroadcast, .peer = 0, .inputs = {F32({2})}},
                           {.kind = Kind::kBroadcast, .peer = 3, .inputs = {F32({2})}}),
                  "rank 13 called broadcast(float32[2], root=3)");
}

TEST_P(Faults, CallsThatTakeDifferentNumbersOfPassesAndRoundsAreNamed) {
  EXPECT_CONTAINS(Disagree({.kind = Kind::kAllReduce, .inputs = {{DType::kBF16, {600'000}}}},
                           {.kind = Kind::kBarrier}),
                  "rank 13 called barrier()");
}

TEST_P(Faults, AnUnevenAllToAllNamesThePairThatDisagrees) {
  const std::vector<TensorSpec> even(4, F32({2}));
  Call odd{.kind = Kind::kAllToAllUneven, .inputs = even, .like = even};
  odd.like[1] = F32({5});
  EXPECT_CONTAINS(Disagree({.kind = Kind::kAllToAllUneven, .inputs = even, .like = even}, odd),
                  "rank 11 sends float32[2] to rank 13, which expects float32[5]");
}

TEST_P(Faults, ARaggedCountBeyondTheCapacityFailsEveryRank) {
  const Call call{
      .kind = Kind::kAllToAllRagged, .size = 4, .inputs = {F32({4, 2}), {DType::kS32, {4}}}};
  const auto errors = cluster_.Errors([&](Communicator& communicator, GroupRank rank) {
    Exchange(communicator, call, {Bytes(32), Encode(DType::kS32, {1, rank == 2 ? 3.0 : 2, 0, 2})});
  });
  for (const auto& error : errors) EXPECT_CONTAINS(error, "entry of 3, outside 0 to the capacity");
}

TEST_P(Faults, ATimeoutNamesTheCallAndOnlyTheRankThatNeverArrived) {
  cluster_.Run([](Communicator& communicator, GroupRank) { Barrier(communicator); });
  cluster_[0].set_timeout(Timeout(500));
  for (const std::string& error : BarrierWithout(3)) {
    EXPECT_CONTAINS(error,
                    "host call #2 of group 'test', barrier() on rank 10, failed: "
                    "timed out after 500 ms; rank 13 never arrived");
  }
}

TEST_P(Faults, ARankThatLeftIsNamed) {
  cluster_.Leave(3);
  for (const auto& error : BarrierWithout(3))
    EXPECT_CONTAINS(error, "rank 13 exited, or destroyed");
}

TEST_P(Faults, RanksThatLeaveRightAfterTheirLastCallFailNobody) {
  const Trial trial({.kind = Kind::kGather, .size = 4, .peer = 3, .inputs = {F32({300'000})}}, 1);
  cluster_.Run([&](Communicator& communicator, GroupRank rank) {
    EXPECT_EQ(trial.Run(communicator), "");
    cluster_.Leave(rank);
  });
}

TEST_P(Faults, AnAbortReachesWaitingRanksAndFailsLaterCallsOnBothChannels) {
  const auto errors = cluster_.Errors([](Communicator& communicator, GroupRank rank) {
    if (rank == 1) communicator.Abort("rank 11 gave up");
    Barrier(communicator);
  });
  for (const std::string& error : errors) EXPECT_CONTAINS(error, "rank 11 gave up");
  EXPECT_CONTAINS(
      MessageOf<CommError>([&] { RunCall(cluster_[2], {.size = 4}, {}, comm::ChannelId::kGraph); }),
      "rank 11 gave up");
}

TEST_P(Faults, ALongCauseIsCutBetweenCharacters) {
  std::string cause;
  while (cause.size() < 10'000) cause += "é";
  cluster_[1].Abort(cause);
  for (const std::string& error : BarrierWithout(1)) EXPECT_CONTAINS(error, "é. ");
}

TEST(NetworkFaults, ACutConnectionIsNamed) {
  Cluster cluster("001");
  cluster.fabric().Cut(2);
  const auto errors =
      cluster.Errors([](Communicator& communicator, int) { Barrier(communicator); });
  EXPECT_CONTAINS(errors[0], "rank 2 died, or the connection broke");
  EXPECT_CONTAINS(errors[1], "rank 2 died, or the connection broke");
  EXPECT_CONTAINS(errors[2], "died, or the connection broke");
}

TEST(NetworkFaults, ARankThatLeavesAFailedGroupPassesOnTheCause) {
  Cluster cluster("011");
  cluster.fabric().Cut(2);
  cluster[2].Abort("rank 2 gave up");
  cluster.Leave(1);
  const Call receive{.kind = Kind::kRecv, .size = 3, .peer = 1};
  EXPECT_CONTAINS(MessageOf<CommError>([&] { Exchange(cluster[0], receive, {}); }),
                  "rank 2 gave up");
}

TEST(ProcessFaults, AKilledRankIsNamed) {
  const Fabric fabric("00");
  const pid_t child = fork();
  const auto communicator = fabric.Join(child == 0 ? 1 : 0, kLongTimeout);
  if (child == 0) raise(SIGKILL);
  EXPECT_CONTAINS(MessageOf<CommError>([&] { Barrier(*communicator); }), "rank 1 died");
  waitpid(child, nullptr, 0);
}

TEST(ProcessFaults, AnInterruptEndsAWait) {
  const auto previous = signal(SIGINT, [](int) {});
  comm::SetInterruptible(true);
  Cluster cluster("00");
  raise(SIGINT);  // before the wait, and the program has not taken it
  const auto errors = cluster.Errors([](Communicator& communicator, GroupRank rank) {
    if (rank == 0) return Barrier(communicator);
    while (!communicator.failed()) std::this_thread::sleep_for(Timeout(10));
  });
  comm::SetInterruptible(false);
  signal(SIGINT, previous);
  EXPECT_CONTAINS(errors[0], "it was interrupted");
}

TEST(ProcessFaults, GroupsLeaveNoDescriptorBehind) {
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  comm::Doorbell::Own();  // which belongs to the process
  const auto before = descriptors();
  Cluster("0011").Run([](Communicator& communicator, GroupRank) { Barrier(communicator); });
  EXPECT_EQ(descriptors(), before);
}

}  // namespace
}  // namespace xla_coll::test
