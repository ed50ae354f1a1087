#include "comm/process/unread_failures.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

#include "comm/process/per_process.h"

namespace xla_coll::comm {
namespace {

struct Failures {
  std::mutex mutex;
  std::map<std::string, bool> is_read;
};

Failures& Get() {
  return PerProcess<Failures>([] { return new Failures; });
}

std::string FirstLine(std::string_view text) {
  return std::string(text.substr(0, text.find('\n')));
}

}  // namespace

void NoteFailure(std::string_view message) {
  const std::lock_guard lock(Get().mutex);
  Get().is_read.try_emplace(FirstLine(message), false);
}

void NoteFailureRead(std::string_view message) {
  const std::lock_guard lock(Get().mutex);
  Get().is_read[FirstLine(message)] = true;
}

void ExitIfAnyFailureIsUnread() {
  const std::lock_guard lock(Get().mutex);
  bool any = false;
  for (const auto& [message, is_read] : Get().is_read) {
    if (is_read) continue;
    std::fprintf(stderr, "xla_coll: a call failed, and the program never read its result: %s\n",
                 message.c_str());
    any = true;
  }
  if (!any) return;
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

void SettleFailuresIfAnyWasRead() {
  const std::lock_guard lock(Get().mutex);
  if (std::ranges::any_of(Get().is_read, [](const auto& each) { return each.second; })) {
    Get().is_read.clear();
  }
}

}  // namespace xla_coll::comm
