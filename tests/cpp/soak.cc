// soak [collectives] [seed]
//
// Four processes run mixed collectives, with random delays and with messages in between, on groups
// that overlap. Every result is checked, and memory must stay flat after three tenths.
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <iostream>
#include <sstream>
#include <thread>

#include "support/calls.h"
#include "support/cluster.h"
#include "support/trial.h"

namespace xla_coll::test {
namespace {

constexpr int kProcesses = 4;
constexpr int64_t kAllowedGrowthKiB = 512;
// Two groups span hosts. Each has a network with a pool, and a few more buffers in use.
constexpr int64_t kAllowedBufferBytes = 2 * (comm::tuning::kPoolBytes + (16 << 20));

// Resident memory wanders with malloc's free lists and with the pools, so it would hide a slow
// leak. These count what is allocated and not yet freed.
std::atomic<int64_t> live_buffer_bytes;
std::atomic<int64_t> live_other_bytes;

void Count(void* block, int64_t sign) {
  const size_t bytes = malloc_usable_size(block);
  const bool is_buffer = bytes >= comm::tuning::kMinPooledBytes;
  (is_buffer ? live_buffer_bytes : live_other_bytes) += sign * static_cast<int64_t>(bytes);
}

struct Group {
  Group(std::string_view hosts, const std::vector<int>& ranks)
      : members(ranks),
        spans_hosts(hosts.find('1') != hosts.npos),
        fabric(hosts, ranks, std::make_shared<Networks>(0)) {}

  std::vector<int> members;
  bool spans_hosts;
  Fabric fabric;
};

// Shared memory is left out: it has a fixed size, but counts only once it has been touched.
int64_t PrivateMemoryKiB() {
  std::ifstream status("/proc/self/status");
  int64_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == "RssAnon:" && status >> kib) return kib;
  }
  throw std::runtime_error("/proc/self/status has no RssAnon");
}

// Mostly tiny, at times past the one-pass all-reduce, and rarely several rounds long.
int64_t RandomBytes(Random& random) {
  if (random.Below(500) == 0) return random.Below(3 << 20);
  return random.Below(20) == 0 ? random.Below(100 << 10) : 0;
}

void PassAround(comm::Communicator& communicator, comm::ChannelId channel, Random& random) {
  const int size = communicator.group().size();
  const GroupRank rank = communicator.group().rank;
  const GroupRank previous = (rank + size - 1) % size;
  const int tag = random.Below(3);
  const std::vector<TensorSpec> specs = {{DType::kU8, {RandomBytes(random) + random.Below(64)}}};
  const uint64_t seed = random.Next();
  const auto message = [&](GroupRank from) { return Random(seed + from).Noise(specs[0].bytes()); };

  const Call send{
      .kind = Kind::kSend, .size = size, .peer = (rank + 1) % size, .tag = tag, .inputs = specs};
  const Call receive{
      .kind = Kind::kRecv, .size = size, .peer = previous, .tag = tag, .like = specs};
  Exchange(communicator, send, {message(rank)}, channel);
  if (Exchange(communicator, receive, {}, channel)[0] != message(previous)) {
    throw std::runtime_error("a message is wrong");
  }
}

void Step(comm::Communicator& communicator, Random random) {
  const auto channel = static_cast<comm::ChannelId>(random.Below(comm::kChannels));
  const Kind kind = kCollectives[random.Below(kCollectives.size())];
  const Call call = RandomCall(kind, communicator.group().size(), random, RandomBytes(random));
  const std::string wrong = Trial(call, random.Next()).Run(communicator, channel);
  if (!wrong.empty()) throw std::runtime_error(wrong);
  if (random.Below(8) == 0) PassAround(communicator, channel, random);
}

// The longest delays make the others go to sleep.
void Dawdle(Random& random) {
  if (random.Below(200) != 0) return;
  std::this_thread::sleep_for(std::chrono::microseconds(random.Below(2500)));
}

// The addresses of `members`. All processes call, on a group of them all.
std::vector<comm::NetworkAddress> GatherAddresses(comm::Communicator& all,
                                                  const comm::NetworkAddress& own,
                                                  const std::vector<int>& members) {
  constexpr int64_t kBytes = 4096;
  std::string text = Cat(own.network, " ", own.port, " ", own.wire.size(), ":", own.wire);
  text.resize(kBytes);
  const auto bytes = std::as_bytes(std::span(text));
  const Call gather{
      .kind = Kind::kAllGather, .size = kProcesses, .inputs = {{DType::kU8, {kBytes}}}};
  const Bytes gathered = Exchange(all, gather, {Bytes(bytes.begin(), bytes.end())})[0];
  std::vector<comm::NetworkAddress> addresses;
  for (const int member : members) {
    text.assign(reinterpret_cast<const char*>(gathered.data()) + member * kBytes, kBytes);
    comm::NetworkAddress& address = addresses.emplace_back();
    size_t size = 0;
    std::istringstream(text) >> address.network >> address.port >> size;
    address.wire = text.substr(text.find(':') + 1, size);
  }
  return addresses;
}

void RunProcess(int process, const std::vector<Group>& groups, int64_t collectives, uint64_t seed) {
  std::vector<std::unique_ptr<comm::Communicator>> communicators;
  for (const Group& group : groups) {
    const auto rank = std::ranges::find(group.members, process) - group.members.begin();
    const bool is_member = rank < std::ssize(group.members);
    std::shared_ptr<comm::Network> network;
    std::vector<comm::NetworkAddress> addresses;
    if (group.spans_hosts) {
      if (is_member) network = std::make_shared<comm::Network>(Loopback());
      const comm::NetworkAddress own = is_member ? network->Reserve() : comm::NetworkAddress();
      addresses = GatherAddresses(*communicators[0], own, group.members);
    }
    communicators.push_back(
        is_member ? group.fabric.Join(static_cast<int>(rank), 10 * kLongTimeout, network, addresses)
                  : nullptr);
  }
  Random shared(seed);
  Random own(seed + 1 + process);
  int64_t warm_kib = 0;
  int64_t kib = 0;
  for (int64_t tenth = 1, done = 0; tenth <= 10; ++tenth) {
    for (; done < collectives * tenth / 10; ++done) {
      const auto& communicator = communicators[shared.Below(std::ssize(groups))];
      const Random step(shared.Next());
      Dawdle(own);
      if (communicator) Step(*communicator, step);
    }
    for (const auto& communicator : communicators) {
      if (communicator) RunCall(*communicator, {.size = communicator->group().size()}, {});
    }
    kib = live_other_bytes >> 10;
    if (tenth <= 3) warm_kib = std::max(warm_kib, kib);
    std::cout << Cat("process ", process, " after ", done, ": ", kib, " KiB and ",
                     live_buffer_bytes >> 10, " KiB of large buffers allocated, ",
                     PrivateMemoryKiB(), " KiB resident\n")
              << std::flush;
  }
  if (kib > warm_kib + kAllowedGrowthKiB || live_buffer_bytes > kAllowedBufferBytes) {
    throw std::runtime_error("its memory grew");
  }
}

int Soak(int64_t collectives, uint64_t seed) {
  std::vector<Group> groups;
  groups.emplace_back("0000", std::vector{0, 1, 2, 3});
  groups.emplace_back("000", std::vector{3, 1, 2});
  groups.emplace_back("00", std::vector{0, 1});
  groups.emplace_back("00", std::vector{2, 3});
  groups.emplace_back("0101", std::vector{0, 1, 2, 3});
  groups.emplace_back("01", std::vector{3, 0});

  const auto start = std::chrono::steady_clock::now();
  for (int process = 0; process < kProcesses; ++process) {
    if (comm::CheckSystem(fork(), "fork") != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      RunProcess(process, groups, collectives, seed);
      return EXIT_SUCCESS;
    } catch (const std::exception& error) {
      std::cerr << Cat("process ", process, ": ", error.what(), "\n");
      return EXIT_FAILURE;
    }
  }
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) return EXIT_FAILURE;
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  std::cout << collectives << " collectives were right, in " << elapsed.count() << " s\n";
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace xla_coll::test

void* operator new(size_t bytes) {
  void* block = std::malloc(bytes);
  if (block == nullptr) throw std::bad_alloc();
  xla_coll::test::Count(block, 1);
  return block;
}

void operator delete(void* block) noexcept {
  xla_coll::test::Count(block, -1);
  std::free(block);
}

void operator delete(void* block, size_t) noexcept { operator delete(block); }

int main(int argc, char** argv) {
  return xla_coll::test::Soak(argc > 1 ? std::stoll(argv[1]) : 1'000'000,
                              argc > 2 ? std::stoull(argv[2]) : 1);
}
