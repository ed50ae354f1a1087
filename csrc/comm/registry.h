// The communicators of this process, by name. A compiled graph finds its groups here.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "comm/communicator.h"

namespace xla_coll::comm {

class Registry {
 public:
  // Connects the given ranks, unless they are already, and returns the name of their group.
  using Connector = std::function<std::string(const std::vector<GlobalRank>&)>;

  static Registry& Get();

  void Add(std::shared_ptr<Communicator> communicator);
  void Remove(const Communicator& communicator);
  // Null if there is none.
  std::shared_ptr<Communicator> Find(std::string_view name) const;
  std::vector<std::shared_ptr<Communicator>> All() const;

  // For HLO that names its peers only by replica id.
  void set_connector(Connector connector) { connector_ = std::move(connector); }
  std::string Connect(const std::vector<GlobalRank>& ranks) const { return connector_(ranks); }

  // Whether this process is a fork of one that had communicators. It must leave those alone: they
  // are the parent's, and their threads do not exist here.
  static bool InForkedChild();

 private:
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Communicator>, std::less<>> communicators_;
  Connector connector_;
};

}  // namespace xla_coll::comm
