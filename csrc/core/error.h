// The exceptions that the native code throws, and a helper to word them.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace xla_coll {

// The caller's input is wrong. Nothing was sent or overwritten, and the group is still usable.
class ArgumentError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// Communication failed: a mismatch, a timeout or a lost peer. The group is unusable afterwards.
class CommError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
std::string Cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return std::move(text).str();
}

template <typename Range>
std::string Join(const Range& items, const char* separator = ", ") {
  std::ostringstream text;
  const char* next = "";
  for (const auto& item : items) {
    text << next << item;
    next = separator;
  }
  return std::move(text).str();
}

template <typename... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  throw ArgumentError(Cat(parts...));
}

}  // namespace xla_coll
