// Assertions on error messages.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <string_view>

#include "core/error.h"

namespace xla_coll::test {

inline testing::AssertionResult Contains(std::string_view text, std::string_view part) {
  if (text.find(part) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << Cat('"', text, "\" lacks \"", part, '"');
}

// The message of the Error that `action` throws.
template <typename Error>
std::string MessageOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace xla_coll::test

#define EXPECT_CONTAINS(text, part) EXPECT_TRUE(::xla_coll::test::Contains(text, part))
#define EXPECT_REFUSED(statement, part) \
  EXPECT_CONTAINS(::xla_coll::test::MessageOf<::xla_coll::ArgumentError>([&] { statement; }), part)
