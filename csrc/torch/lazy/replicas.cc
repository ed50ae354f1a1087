#include "torch/lazy/replicas.h"

#include <algorithm>
#include <thread>

#include "comm/process/interrupt.h"
#include "torch/group.h"
#include "torch/lazy/order.h"
#include "xla/pjrt/plugin.h"

namespace xla_coll::pytorch {
namespace {

struct OwnDevice {
  std::function<Device(const std::string&)> describe;
  std::mutex mutex;  // never held around `describe`, which takes the GIL
  std::optional<Device> device;

  static OwnDevice& Get() {
    static auto* own = new OwnDevice;  // never freed: it holds a Python object
    return *own;
  }

  std::optional<Device> Find() {
    const std::lock_guard lock(mutex);
    return device;
  }
};

std::string KeyOf(const comm::GroupInfo& group, GroupRank member) {
  return Cat("replica/", group.id, "/", member);
}

[[noreturn]] void Fail(comm::Communicator& communicator, const std::string& cause) {
  communicator.Abort(cause);
  communicator.ThrowIfFailed();
  throw CommError(cause);
}

}  // namespace

void Device::SetSource(std::function<Device(const std::string&)> describe) {
  OwnDevice::Get().describe = std::move(describe);
}

Device Device::Get(std::string_view op) {
  OwnDevice& own = OwnDevice::Get();
  if (const auto known = own.Find()) return *known;
  const Device device = own.describe(std::string(op));
  {
    const std::lock_guard lock(own.mutex);
    own.device = device;
  }
  for (const auto& group : comm::Registry::Get().All()) {
    if (group->inherited()) continue;
    static_cast<Group&>(*group).replicas().Publish(group->info(), device.replica);
  }
  return device;
}

std::optional<ReplicaId> Device::KnownReplica() {
  if (const auto known = OwnDevice::Get().Find()) return known->replica;
  if (pjrt::PluginIsRunning()) return static_cast<ReplicaId>(pjrt::PluginOptions().rank);
  return std::nullopt;
}

void Replicas::Publish(const comm::GroupInfo& group, ReplicaId own) const {
  if (group.replicas[group.rank]) return;
  if (const auto store = store_.lock()) store->set(KeyOf(group, group.rank), Cat(own));
}

std::vector<ReplicaId> Replicas::Get(comm::Communicator& communicator, std::string_view op) {
  const Device device = Device::Get(op);
  std::unique_lock lock(mutex_);
  if (!known_.empty()) return known_;
  lock.unlock();

  const comm::GroupInfo& group = communicator.group();
  std::vector<ReplicaId> replicas;
  for (GroupRank member = 0; member < group.size(); ++member) {
    const std::optional<ReplicaId> told = group.replicas[member];
    const ReplicaId replica = told ? *told : Await(communicator, member);
    if (replica >= device.replica_count || std::ranges::count(replicas, replica) != 0 ||
        (member == group.rank && replica != device.replica)) {
      Fail(communicator,
           Cat(op, ": the ranks of group '", group.name, "' are not the replicas of one XLA job: ",
               group.Mention({member}), " has replica ", replica, " of ", device.replica_count,
               ", and so does another rank, or it is out of range. Start XLA in all processes "
               "together, as torch_xla.launch or init_method=\"xla://\" does"));
    }
    replicas.push_back(replica);
  }
  lock.lock();
  return known_ = replicas;
}

ReplicaId Replicas::Await(comm::Communicator& communicator, GroupRank member) const {
  constexpr std::chrono::milliseconds kPause(5);
  const comm::GroupInfo& group = communicator.group();
  const std::string key = KeyOf(group, member);
  const auto store = store_.lock();
  const auto start = std::chrono::steady_clock::now();
  const comm::InterruptWatch interrupts;
  while (!store || !store->check({key})) {
    LaunchLazyCollectives();
    communicator.ThrowIfFailed();
    const auto fail = [&](const char* cause) {
      Fail(communicator, Cat(group.Mention({group.rank}), " waited for ", group.Mention({member}),
                             " to start XLA, to learn its replica, but ", cause));
    };
    if (interrupts.Interrupted()) fail("it was interrupted");
    if (communicator.HasDied(member)) fail("that rank died");
    if (std::chrono::steady_clock::now() - start > communicator.timeout()) fail("timed out");
    std::this_thread::sleep_for(kPause);
  }
  return std::stoll(store->get_to_str(key));
}

}  // namespace xla_coll::pytorch
