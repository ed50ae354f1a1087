#include "comm/bootstrap/rendezvous.h"

#include <gtest/gtest.h>
#include <sys/socket.h>

#include <map>
#include <mutex>
#include <thread>

#include "comm/bootstrap/local_socket.h"
#include "support/cluster.h"
#include "support/errors.h"

namespace xla_coll::test {
namespace {

class MemoryStore final : public comm::Store {
 public:
  void Set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    values_[key] = value;
  }
  bool Has(const std::vector<std::string>& keys) override {
    const std::lock_guard lock(mutex_);
    return std::ranges::all_of(keys, [&](const auto& key) { return values_.contains(key); });
  }
  std::vector<std::string> Get(const std::vector<std::string>& keys) override {
    const std::lock_guard lock(mutex_);
    std::vector<std::string> values;
    for (const std::string& key : keys) values.push_back(values_.at(key));
    return values;
  }
  int64_t Increment(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    return std::ssize(values_[key] += '+');
  }
  void Delete(const std::string& key) override {
    if (!can_delete) throw std::logic_error("this store cannot delete");
    const std::lock_guard lock(mutex_);
    values_.erase(key);
  }
  size_t size() const { return values_.size(); }

  bool can_delete = true;

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> values_;
};

class Rendezvous : public testing::Test {
 protected:
  void Arrive(GroupRank rank, const comm::Locality& locality, Timeout timeout) {
    groups_[rank] = {"test", {GlobalRank{4}, GlobalRank{5}, GlobalRank{6}}, rank};
    comm::WireOptions wire = Loopback();
    if (rank == rank_without_wire_) wire.interfaces = "nowhere0";
    transports_[rank] =
        comm::Rendezvous(groups_[rank], store_, locality, wire, {timeout, has_died_, max_silence_});
  }

  // The last rank comes late. Returns the leaders, on which all must agree.
  std::vector<GroupRank> Gather(const std::array<comm::Locality, 3>& localities = {},
                                Timeout timeout = kLongTimeout) {
    const auto errors = InParallel(3, [&](int rank) {
      if (rank == 2) std::this_thread::sleep_for(Timeout(20));
      Arrive(rank, localities[rank], timeout);
    });
    EXPECT_EQ(Join(errors, ""), "");
    for (const comm::GroupInfo& group : groups_) {
      EXPECT_EQ(group.id, groups_[0].id);
      EXPECT_EQ(group.leaders, groups_[0].leaders);
    }
    return groups_[0].leaders;
  }

  MemoryStore store_;
  std::array<comm::GroupInfo, 3> groups_;
  std::array<comm::Transports, 3> transports_;
  GroupRank rank_without_wire_ = -1;
  std::function<bool(GlobalRank)> has_died_;
  Timeout max_silence_ = kLongTimeout;
};

TEST(LocalSockets, TellAFullBacklogFromAMissingListener) {
  const std::string name = Cat("xla_coll.test.", getpid());
  EXPECT_FALSE(comm::TryConnect(name).is_busy);
  const comm::Descriptor listener = comm::Listen(name);
  ASSERT_EQ(listen(listener.get(), 0), 0);  // which leaves room for one
  const comm::Connection first = comm::TryConnect(name);
  EXPECT_TRUE(first.socket);
  EXPECT_TRUE(comm::TryConnect(name).is_busy);
  EXPECT_TRUE(comm::Accept(listener));
  EXPECT_TRUE(comm::TryConnect(name).socket);
}

TEST_F(Rendezvous, OnlyRanksWithEqualLabelsShareMemory) {
  ASSERT_EQ(Gather({{{true, "rack a"}, {true, "rack b"}, {true, "rack a"}}}),
            (std::vector{0, 1, 0}));
  *transports_[0].memory->data() = std::byte{7};
  EXPECT_EQ(*transports_[1].memory->data(), std::byte{0});
  EXPECT_EQ(*transports_[2].memory->data(), std::byte{7});
}

TEST_F(Rendezvous, ARankThatSharesNoMemoryIsAHostOfItsOwn) {
  EXPECT_EQ(Gather({{{false, ""}, {true, ""}, {true, ""}}}), (std::vector{0, 1, 1}));
}

TEST_F(Rendezvous, StaleKeysGiveANewGroupWithNewMemory) {
  store_.can_delete = false;
  Gather();
  const uint64_t old_id = groups_[0].id;
  *transports_[0].memory->data() = std::byte{7};
  ASSERT_EQ(Gather(), (std::vector{0, 0, 0}));
  EXPECT_NE(groups_[0].id, old_id);
  EXPECT_EQ(*transports_[2].memory->data(), std::byte{0});
}

TEST_F(Rendezvous, AGroupLeavesNoKeysInTheStore) {
  Gather();
  Gather({{{true, "a"}, {true, "a"}, {true, "b"}}});
  EXPECT_EQ(store_.size(), 0U);
}

TEST_F(Rendezvous, ATimeoutNamesTheMissingRanks) {
  EXPECT_EQ(MessageOf<CommError>([&] { Arrive(1, {}, Timeout(20)); }),
            "could not create group 'test': timed out; ranks 4, 6 never arrived");
}

TEST_F(Rendezvous, StaleKeysDoNotStandInForMissingRanks) {
  store_.can_delete = false;
  Gather();
  EXPECT_CONTAINS(MessageOf<CommError>([&] { Arrive(0, {}, Timeout(20)); }),
                  "ranks 5, 6 never arrived");
}

TEST_F(Rendezvous, AGroupOnOneHostHasNoNetwork) {
  Gather();
  EXPECT_EQ(transports_[0].network, nullptr);
}

TEST_F(Rendezvous, GroupsShareANetworkForAsLongAsOneHasIt) {
  const std::array<comm::Locality, 3> apart = {{{true, "a"}, {true, "a"}, {true, "b"}}};
  Gather(apart);
  const std::vector<comm::NetworkAddress> first = groups_[0].addresses;
  transports_[1] = {};
  Gather(apart);
  const std::vector<comm::NetworkAddress>& second = groups_[2].addresses;
  EXPECT_EQ(second[0].network, first[0].network);
  EXPECT_EQ(second[0].wire, first[0].wire);
  EXPECT_NE(second[0].port, first[0].port);
  EXPECT_NE(second[1].network, first[1].network);
}

TEST_F(Rendezvous, WhatFailsOnOneRankIsSaidOnAll) {
  rank_without_wire_ = 1;
  for (const std::string& error :
       InParallel(3, [&](int rank) { Arrive(rank, {.share_memory = false}, kLongTimeout); })) {
    EXPECT_CONTAINS(error, "could not create group 'test': on rank 5, GLOO_SOCKET_IFNAME names");
  }
}

TEST_F(Rendezvous, ARankThatCameAndFellSilentIsNamed) {
  max_silence_ = 3 * comm::tuning::kHeartbeatInterval;
  store_.Set("pulse/2", "1");
  store_.Set("address/2", "1 +");
  for (const auto& error : InParallel(2, [&](int rank) { Arrive(rank, {}, kLongTimeout); })) {
    EXPECT_CONTAINS(error, "rank 6 died, or stopped answering");
  }
}

TEST_F(Rendezvous, ARankThatIsKnownToBeDeadIsNotWaitedFor) {
  has_died_ = [](GlobalRank rank) { return rank == GlobalRank{4}; };
  EXPECT_CONTAINS(MessageOf<CommError>([&] { Arrive(1, {}, kLongTimeout); }), "rank 4 died");
}

TEST_F(Rendezvous, ATimeoutOfCenturiesDoesNotExpireAtOnce) {
  EXPECT_EQ(Gather({}, std::chrono::years(300)), (std::vector{0, 0, 0}));
}

}  // namespace
}  // namespace xla_coll::test
