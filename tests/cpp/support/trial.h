// A collective with seeded inputs for all ranks, and a plain reference for its results.
#pragma once

#include <string>
#include <vector>

#include "comm/communicator.h"
#include "support/numbers.h"

namespace xla_coll::test {

// Runs any call on buffers that the caller owns.
void RunCall(comm::Communicator& communicator, const Call& call,
             const std::vector<std::byte*>& buffers,
             comm::ChannelId channel = comm::ChannelId::kHost);

// Runs any call, and returns its results. Buffers that the call must not touch are null, and such
// results come back empty.
std::vector<Bytes> Exchange(comm::Communicator& communicator, const Call& call,
                            std::vector<Bytes> inputs,
                            comm::ChannelId channel = comm::ChannelId::kHost);

class Trial {
 public:
  // The inputs are noise, or for a reduction small integers, which every order combines exactly.
  // An uneven all-to-all gets a size for each pair of ranks, of at most that of inputs[0].
  Trial(const Call& call, uint64_t seed);

  // Runs this rank's part, and says what was wrong with its results, if anything.
  std::string Run(comm::Communicator& communicator,
                  comm::ChannelId channel = comm::ChannelId::kHost) const;

 private:
  void DrawUnevenShapes(Random& random);
  void DrawReduction(size_t index, Random& random);
  void DrawRaggedCounts(Random& random);
  Bytes Expected(GroupRank rank, size_t index) const;
  Bytes ExpectedRows(GroupRank rank) const;

  std::vector<Call> calls_;                 // by rank
  std::vector<std::vector<Bytes>> inputs_;  // by rank
  std::vector<Bytes> reduced_;              // by tensor
  std::vector<std::vector<double>> counts_;
};

}  // namespace xla_coll::test
