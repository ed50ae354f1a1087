#include "comm/registry.h"

#include <pthread.h>

namespace xla_coll::comm {
namespace {

bool in_forked_child = false;

}  // namespace

Registry& Registry::Get() {
  static auto* registry = new Registry;  // never freed: XLA's threads may outlive static objects
  return *registry;
}

bool Registry::InForkedChild() { return in_forked_child; }

void Registry::Add(std::shared_ptr<Communicator> communicator) {
  [[maybe_unused]] static const int watching_forks =
      pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });
  const std::string name = communicator->group().name;
  const std::lock_guard lock(mutex_);
  communicators_[name] = std::move(communicator);
}

void Registry::Remove(const Communicator& communicator) {
  const std::lock_guard lock(mutex_);
  std::erase_if(communicators_,
                [&](const auto& each) { return each.second.get() == &communicator; });
}

std::shared_ptr<Communicator> Registry::Find(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  const auto found = communicators_.find(name);
  return found != communicators_.end() ? found->second : nullptr;
}

std::vector<std::shared_ptr<Communicator>> Registry::All() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Communicator>> all;
  all.reserve(communicators_.size());
  for (const auto& [name, communicator] : communicators_) all.push_back(communicator);
  return all;
}

}  // namespace xla_coll::comm
