// Networks on the loopback, for ranks that are threads of this process.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "comm/net/network.h"

namespace xla_coll::test {

comm::WireOptions Loopback();

class Networks {
 public:
  explicit Networks(int ranks);
  // All at once, since each waits for the others' receipts.
  ~Networks();

  const std::shared_ptr<comm::Network>& operator[](int rank) const { return networks_[rank]; }
  // The addresses of a new group of all the ranks.
  std::vector<comm::NetworkAddress> Reserve() const;

  // Polls all networks until `holds`. Returns false if that takes a minute.
  bool PollUntil(const std::function<bool()>& holds) const;
  // Breaks the rank's connections, also those that it has not needed yet.
  void Cut(int rank) const;

 private:
  std::vector<std::shared_ptr<comm::Network>> networks_;
};

}  // namespace xla_coll::test
