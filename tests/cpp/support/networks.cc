#include "support/networks.h"

#include <sys/socket.h>

#include <fstream>
#include <thread>

#include "comm/net/session.h"
#include "core/error.h"

namespace xla_coll::test {
namespace {

// The descriptor itself, and all that it watches if it is an epoll instance.
void AddWatched(int descriptor, std::vector<int>& all) {
  all.push_back(descriptor);
  std::ifstream info(Cat("/proc/self/fdinfo/", descriptor));
  for (std::string word; info >> word;) {
    if (int watched = 0; word == "tfd:" && info >> watched) AddWatched(watched, all);
  }
}

}  // namespace

comm::WireOptions Loopback() { return {{UCX_LIBRARY}, "lo"}; }

Networks::Networks(int ranks) {
  while (std::ssize(networks_) < ranks) {
    networks_.push_back(std::make_shared<comm::Network>(Loopback()));
  }
}

Networks::~Networks() {
  std::vector<std::jthread> threads;
  for (auto& network : networks_) threads.emplace_back([&network] { network.reset(); });
}

std::vector<comm::NetworkAddress> Networks::Reserve() const {
  std::vector<comm::NetworkAddress> addresses;
  for (const auto& network : networks_) addresses.push_back(network->Reserve());
  return addresses;
}

bool Networks::PollUntil(const std::function<bool()>& holds) const {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    bool has_happened = false;
    for (const auto& network : networks_) has_happened = network->Progress() || has_happened;
    if (!has_happened) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return true;
}

void Networks::Cut(int rank) const {
  comm::GroupInfo group{.members = std::vector<GlobalRank>(networks_.size()),
                        .addresses = Reserve()};
  std::deque<comm::Session> sessions;
  for (; group.rank < group.size(); ++group.rank) {
    sessions.emplace_back(group, *networks_[group.rank],
                          comm::Session::Callbacks{[](const std::string&) {}, [] {}});
  }
  sessions[rank].Ask(comm::ChannelId::kHost);
  int descriptor = -1;
  PollUntil([&] {
    return sessions[rank].Silent(comm::ChannelId::kHost).empty() &&
           (descriptor = networks_[rank]->PrepareToSleep()) >= 0;
  });
  std::vector<int> descriptors;
  AddWatched(descriptor, descriptors);
  for (const int each : descriptors) shutdown(each, SHUT_RDWR);
}

}  // namespace xla_coll::test
