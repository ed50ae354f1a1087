#include "torch/c10d/gloo_wire.h"

#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>

#include <future>
#include <iomanip>
#include <map>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "comm/process/interrupt.h"
#include "comm/process/private_sockets.h"
#include "comm/process/right_of_way.h"

namespace xla_coll::pytorch {
namespace {

// Gloo has each rank publish its address, and then waits for the others' one by one. This store
// fetches them in one exchange, which also heeds Ctrl-C, and names a rank that fails or dies.
class AddressBook final : public c10d::PrefixStore {
 public:
  AddressBook(const std::string& prefix, c10::intrusive_ptr<c10d::Store> store,
              comm::AllGatherText all_gather)
      : PrefixStore(prefix, std::move(store)), all_gather_(std::move(all_gather)) {}

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    if (!all_gather_) return PrefixStore::set(key, value);
    published_ << std::quoted(key) << std::quoted(std::string(value.begin(), value.end()));
  }
  std::vector<uint8_t> get(const std::string& key) override {
    return Knows({key}) ? entries_[key] : PrefixStore::get(key);
  }
  void wait(const std::vector<std::string>& keys) override {
    if (!Knows(keys)) PrefixStore::wait(keys);
  }
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override {
    if (!Knows(keys)) PrefixStore::wait(keys, timeout);
  }
  bool hasExtendedApi() const override { return false; }

  bool has_exchanged() const { return !all_gather_; }
  void ExchangeOnce() {
    if (!all_gather_) return;
    for (const std::string& text : std::exchange(all_gather_, nullptr)(published_.str())) {
      std::istringstream pairs(text);
      for (std::string key, value; pairs >> std::quoted(key) >> std::quoted(value);) {
        entries_[key].assign(value.begin(), value.end());
      }
    }
  }

 private:
  bool Knows(const std::vector<std::string>& keys) {
    ExchangeOnce();
    return std::ranges::all_of(keys, [&](const auto& key) { return entries_.contains(key); });
  }

  comm::AllGatherText all_gather_;
  std::ostringstream published_;
  std::map<std::string, std::vector<uint8_t>> entries_;
};

// Nothing can interrupt Gloo while it connects, so it does that on a thread which Ctrl-C leaves
// behind. That thread may outlive `all_gather`, so it has the calling thread exchange the
// addresses.
c10::intrusive_ptr<c10d::Backend> ConnectGloo(const MakeGloo& make_gloo, const std::string& prefix,
                                              const c10::intrusive_ptr<c10d::Store>& store,
                                              const comm::AllGatherText& all_gather) {
  const comm::InterruptWatch interrupts;
  const auto await = [&](auto& future) {
    while (future.wait_for(comm::tuning::kWatchInterval) != std::future_status::ready) {
      if (interrupts.Interrupted()) throw CommError("it was interrupted");
    }
    return future.get();
  };
  // Empty if Gloo failed before it had an address.
  const auto own = std::make_shared<std::promise<std::optional<std::string>>>();
  std::promise<std::vector<std::string>> everyones;
  std::packaged_task connect([make_gloo, prefix, store, own, all = everyones.get_future().share()] {
    const auto addresses =
        c10::make_intrusive<AddressBook>(prefix, store, [own, all](const std::string& text) {
          own->set_value(text);
          return all.get();
        });
    const auto end_wait_for_address = c10::make_scope_exit([&] {
      if (!addresses->has_exchanged()) own->set_value(std::nullopt);
    });
    auto gloo = make_gloo(addresses);
    addresses->ExchangeOnce();
    return gloo;
  });
  auto address = own->get_future();
  auto connected = connect.get_future();
  std::thread thread(std::move(connect));
  // A future is valid until its result is taken.
  const auto finish =
      c10::make_scope_exit([&] { connected.valid() ? thread.detach() : thread.join(); });
  try {
    if (const auto text = await(address)) everyones.set_value(all_gather(*text));
  } catch (const std::exception&) {
    everyones.set_exception(std::current_exception());
  }
  return await(connected);
}

class GlooTransfer final : public comm::Transfer {
 public:
  GlooTransfer(c10::intrusive_ptr<c10d::Work> work, std::byte* data)
      : work_(std::move(work)), data_(data) {}

  // Deadlines are the monitor's business. One of Gloo's would close every connection.
  bool Wait() override { return work_->wait(std::chrono::years(10)); }
  // It ends one wait, and leaves the transfer as it is.
  void Interrupt() override { work_->abort(); }
  bool HasBegun() const override { return std::atomic_ref(*data_).load() != std::byte{0}; }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
  std::byte* data_;
};

class GlooWire final : public comm::Wire {
 public:
  GlooWire(const comm::GroupInfo& group,
           const std::function<c10::intrusive_ptr<c10d::Backend>()>& connect)
      : lifelines_(group.size()), sockets_([&] {
          gloo_ = connect();
          for (int peer = 0; peer < group.size(); ++peer) {
            if (peer != group.rank) lifelines_[peer] = ReceiveNothing(peer);
          }
        }) {}

  std::unique_ptr<comm::Transfer> Send(int peer, int tag, std::span<std::byte> message) override {
    std::vector<at::Tensor> tensors = Wrap(message);
    const comm::RightOfWay while_it_locks;
    return std::make_unique<GlooTransfer>(gloo_->send(tensors, peer, tag), message.data());
  }

  std::unique_ptr<comm::Transfer> Receive(int peer, int tag, std::span<std::byte> buffer) override {
    std::vector<at::Tensor> tensors = Wrap(buffer);
    const comm::RightOfWay while_it_locks;
    return std::make_unique<GlooTransfer>(gloo_->recv(tensors, peer, tag), buffer.data());
  }

  // Gloo reports a broken connection to the transfers that have not begun, and to no others.
  bool IsBroken(int peer) override {
    try {
      lifelines_[peer]->abort();
      lifelines_[peer]->wait(std::chrono::years(10));
      return false;
    } catch (const std::exception&) {
      return true;
    }
  }

  // Gloo closes its connections when a wait times out, and offers no other way.
  void Close() override {
    for (int peer = 0; peer < std::ssize(lifelines_); ++peer) {
      try {
        if (lifelines_[peer]) ReceiveNothing(peer)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is closed either way
      }
    }
  }

 private:
  // Groups have the tags from those of port 1 on, and letters have 0.
  static constexpr int kUnusedTag = 1;

  static std::vector<at::Tensor> Wrap(std::span<std::byte> bytes) {
    return {at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
  }

  c10::intrusive_ptr<c10d::Work> ReceiveNothing(int peer) {
    std::vector<at::Tensor> tensors = Wrap({&nothing_, 1});
    return gloo_->recv(tensors, peer, kUnusedTag);
  }

  std::byte nothing_{};
  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::vector<c10::intrusive_ptr<c10d::Work>> lifelines_;  // receives that never complete
  comm::PrivateSockets sockets_;
};

}  // namespace

std::unique_ptr<comm::Wire> MakeGlooWire(const MakeGloo& make_gloo, const comm::GroupInfo& group,
                                         const c10::intrusive_ptr<c10d::Store>& store,
                                         const comm::AllGatherText& all_gather) {
  comm::RightOfWay::ImposeOn("libtorch_cpu.so");
  return std::make_unique<GlooWire>(
      group, [&] { return ConnectGloo(make_gloo, Cat(group.id, "/gloo"), store, all_gather); });
}

}  // namespace xla_coll::pytorch
