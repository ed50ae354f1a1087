#include "xla/pjrt/handler.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <span>
#include <unordered_map>

#include "comm/process/unread_failures.h"
#include "comm/registry.h"
#include "xla/ffi/api/ffi.h"
#include "xla/order/call_log.h"
#include "xla/overlap/in_flight.h"

namespace xla_coll::pjrt {
namespace {

namespace ffi = xla::ffi;

template <typename T>
T Read(const ffi::Dictionary& attributes, std::string_view name) {
  const ffi::ErrorOr<T> value = attributes.get<T>(name);
  if (!value.has_value()) throw CommError(Cat("a custom call lacks its attribute ", name));
  return *value;
}

[[noreturn]] void RefuseOtherGroup(const comm::Communicator& communicator) {
  throw CommError(Cat("a graph was compiled for another rank or size of group '",
                      communicator.group().name, "'"));
}

// What the attributes of a custom call say, as rewrite.h describes them, for one rank.
struct Site {
  // A group that is made again under its name is another, and may give this process another rank.
  std::weak_ptr<comm::Communicator> communicator;
  int64_t logged;
  bool writes;
  std::shared_ptr<const comm::Plan> plan;
};

std::shared_ptr<const Site> ReadSite(const XLA_FFI_CallFrame& frame) {
  const ffi::Dictionary attributes(&frame.attrs);
  const auto group = Read<std::string_view>(attributes, "group");
  const auto communicator = comm::Registry::Get().Find(group);
  if (!communicator) throw CommError(Cat("a graph uses group '", group, "', which was destroyed"));
  const GroupRank rank = communicator->group().rank;
  Call call = ParseCall(Read<std::string_view>(attributes, "call"));
  if (call.size != communicator->group().size()) RefuseOtherGroup(*communicator);
  const bool writes = call.kind != Kind::kSend && WritesResults(call, rank);
  const auto origin = Read<std::string_view>(attributes, "origin");
  auto plan = std::make_shared<const comm::Plan>(
      origin.empty() ? comm::MakePlan(std::move(call), rank)
                     : comm::MakePlan(std::move(call), rank, ParseCall(origin)));
  return std::make_shared<const Site>(
      Site{communicator, Read<int64_t>(attributes, "logged"), writes, std::move(plan)});
}

// Each custom call has its own copy of the attributes, which has left the processor's cache by the
// time it runs again. So only the key is read then. XLA does not say when a graph is dropped, so a
// full cache starts over.
class SiteCache {
 public:
  std::pair<std::shared_ptr<const Site>, std::shared_ptr<comm::Communicator>> Get(
      const XLA_FFI_CallFrame& frame) {
    constexpr size_t kKeyIndex = 2;  // XLA sorts the attributes by name
    const auto* scalar = static_cast<const XLA_FFI_Scalar*>(frame.attrs.attrs[kKeyIndex]);
    const int64_t key = *static_cast<const int64_t*>(scalar->value);
    const std::lock_guard lock(mutex_);
    if (const auto found = sites_.find(key); found != sites_.end()) {
      auto communicator = found->second->communicator.lock();
      if (communicator && !communicator->has_left())
        return {found->second, std::move(communicator)};
    }
    if (sites_.size() == kCapacity) sites_.clear();
    const std::shared_ptr<const Site> site = ReadSite(frame);
    sites_[key] = site;
    return {site, std::shared_ptr(site->communicator)};
  }

 private:
  static constexpr size_t kCapacity = 4096;
  std::mutex mutex_;
  std::unordered_map<int64_t, std::shared_ptr<const Site>> sites_;
};

// All operands and results of our custom calls are buffers.
std::byte* Address(void* buffer) {
  return static_cast<std::byte*>(static_cast<XLA_FFI_Buffer*>(buffer)->data);
}

// Takes the call from the log, and returns the next token.
int32_t Advance(comm::Communicator& communicator, const comm::Plan& plan, int32_t token,
                int64_t logged) {
  if (logged == 0) return token;
  if (const auto next = order::CallLog::Get().Take(token, logged)) return *next;
  const comm::GroupInfo& group = communicator.group();
  communicator.Abort(Cat(group.Mention({group.rank}), " was about to run ", plan.summary,
                         " twice or out of order. Either only a part of its lazy graph was run: "
                         "call torch_xla.sync() before whatever reads the tensor. Or it is in the "
                         "body of a loop, and a tensor that depends on it outlived that body"));
  return token;
}

enum class Part : uint8_t { kWhole, kStart };

void Run(Part part, const XLA_FFI_CallFrame& frame) {
  static auto* sites = new SiteCache;  // never freed: XLA's threads may outlive static objects
  const auto [site, communicator] = sites->Get(frame);
  const auto& plan = site->plan;
  const std::span args(frame.args.args, frame.args.size);
  const std::span rets(frame.rets.rets, frame.rets.size);

  // The rewrite may have left out the buffers that this rank does not touch.
  const size_t inputs = args.size() - 1;
  const size_t results = rets.size() - (part == Part::kStart ? 2 : 1);
  const size_t first_result = plan->call.inputs.size();
  if ((inputs < first_result && ReadsInputs(plan->call, communicator->group().rank)) ||
      (results == 0 && site->writes)) {
    RefuseOtherGroup(*communicator);
  }
  thread_local std::vector<std::byte*> kept;
  std::vector<std::byte*>& buffers = kept;
  buffers.resize(first_result + results);
  std::fill(std::ranges::transform(args.first(inputs), buffers.data(), Address).out,
            buffers.data() + first_result, nullptr);
  std::ranges::transform(rets.first(results), buffers.data() + first_result, Address);
  for (size_t i = 0; i < results && !site->writes; ++i) {
    const ffi::AnyBuffer result(static_cast<XLA_FFI_Buffer*>(rets[i]));
    std::memset(result.untyped_data(), 0, result.size_bytes());
  }

  int32_t token = 0;
  std::memcpy(&token, Address(args[inputs]), sizeof(token));
  token = Advance(*communicator, *plan, token, site->logged);
  std::memcpy(Address(rets[results]), &token, sizeof(token));

  overlap::InFlight& in_flight = overlap::InFlight::Get();
  if (part == Part::kWhole && in_flight.idle()) {
    return communicator->Run(comm::ChannelId::kGraph, plan, buffers);
  }
  const int64_t ticket = in_flight.Start(communicator, plan, buffers);
  if (part == Part::kStart) {
    std::memcpy(Address(rets[results + 1]), &ticket, sizeof(ticket));
  } else if (const auto failure = in_flight.Await(ticket)) {
    throw CommError(*failure);
  }
}

ffi::Error Report(const std::string& cause) {
  comm::NoteFailure(cause);
  return {ffi::ErrorCode::kAborted, Cat(kFailurePrefix, cause, "\n")};
}

// It reads the frame itself, since XLA's binding would check and wrap each buffer. A binding still
// answers XLA's questions about the handler.
XLA_FFI_Error* Handle(Part part, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start != nullptr &&
      frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    return ffi::Ffi::Bind().To(ffi::Error::Success)->Call(frame);
  }
  try {
    Run(part, *frame);
    return nullptr;
  } catch (const std::exception& error) {
    return ffi::internal::CreateError(frame->api,
                                      Report(overlap::InFlight::Get().Fail(error.what())));
  }
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the binding decides the signature
ffi::Future Finish(ffi::RemainingArgs args, ffi::RemainingRets rets) {
  int64_t ticket = 0;
  std::memcpy(&ticket, args.get<ffi::AnyBuffer>(rets.size())->untyped_data(), sizeof(ticket));
  ffi::Promise promise;
  ffi::Future future(promise);
  overlap::InFlight::Get().OnEnd(ticket, [promise](const auto& failure) mutable {
    failure ? promise.SetError(Report(*failure)) : promise.SetAvailable();
  });
  return future;
}

}  // namespace

XLA_FFI_Error* HandleCollective(XLA_FFI_CallFrame* frame) { return Handle(Part::kWhole, frame); }

XLA_FFI_Error* HandleStart(XLA_FFI_CallFrame* frame) { return Handle(Part::kStart, frame); }

XLA_FFI_Error* HandleFinish(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind().RemainingArgs().RemainingRets().To(Finish).release();
  return handler->Call(frame);
}

std::optional<std::string> FindFailure(std::string_view message) {
  const size_t start = message.find(kFailurePrefix);
  if (start == std::string_view::npos) return std::nullopt;
  message.remove_prefix(start + kFailurePrefix.size());
  return std::string(message.substr(0, message.find('\n')));
}

}  // namespace xla_coll::pjrt
