#include "xla/cache/disk_cache.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <thread>

#include "comm/process/interrupt.h"
#include "core/error.h"

namespace xla_coll::cache {
namespace {

namespace fs = std::filesystem;

bool Forever(std::chrono::milliseconds /*waited*/) { return true; }

class DiskCaches : public ::testing::Test {
 protected:
  ~DiskCaches() override { fs::remove_all(directory_); }

  fs::path OnlyFile() const {
    EXPECT_EQ(std::distance(fs::directory_iterator(directory_), {}), 1);
    return *fs::directory_iterator(directory_);
  }

  const fs::path directory_ = fs::path(::testing::TempDir()) / Cat("disk-cache-", getpid());
  const DiskCache cache_{directory_, /*is_read_only=*/false};
};

TEST_F(DiskCaches, GiveBackAnyBytesUnderTheirKeyAlone) {
  const std::string value("a\0\nb", 4);
  cache_.Store("key", value);
  EXPECT_EQ(DiskCache(directory_, true).Load("key"), value);
  EXPECT_EQ(cache_.Load("other"), std::nullopt);
}

TEST_F(DiskCaches, IgnoreAFileThatIsCutOrChangedAnywhere) {
  cache_.Store("key", "value");
  const fs::path path = OnlyFile();
  for (uintmax_t size = fs::file_size(path), at = 0; at < size; ++at) {
    cache_.Store("key", "value");
    std::fstream(path).seekp(static_cast<std::streamoff>(at)) << '?';
    EXPECT_EQ(cache_.Load("key"), std::nullopt) << "changed at " << at;
    cache_.Store("key", "value");
    fs::resize_file(path, at);
    EXPECT_EQ(cache_.Load("key"), std::nullopt) << "cut at " << at;
  }
}

TEST_F(DiskCaches, LetOneOfManyMakeAValueAndAnotherIfThatFails) {
  std::atomic<int> attempts = 0;
  const auto make = [&]() -> std::string {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return ++attempts == 1 ? throw std::runtime_error("the first") : "value";
  };
  std::vector<std::jthread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      try {
        EXPECT_EQ(cache_.LoadOrMake("key", make, Forever), "value");
      } catch (const std::runtime_error& error) {
        EXPECT_STREQ(error.what(), "the first");
      }
    });
  }
  threads.clear();
  EXPECT_EQ(attempts, 2);
}

TEST_F(DiskCaches, MakeAValueThemselvesWhenPatienceEndsOrAtAnInterrupt) {
  // The outer call holds the lock for as long as the inner one lasts.
  const auto behind_a_maker = [&](const char* key, const DiskCache::Patience& patience) {
    const auto inner = [&] { return cache_.LoadOrMake(key, [] { return "inner"; }, patience); };
    return cache_.LoadOrMake(key, inner, Forever);
  };
  EXPECT_EQ(behind_a_maker("a", [](auto waited) { return waited.count() < 20; }), "inner");

  const auto previous = signal(SIGINT, [](int) {});
  comm::SetInterruptible(true);
  raise(SIGINT);
  EXPECT_EQ(behind_a_maker("b", Forever), "inner");
  comm::SetInterruptible(false);
  signal(SIGINT, previous);
}

TEST_F(DiskCaches, KeepWhatWasUsedLastAndWhatIsNotTheirs) {
  const DiskCache cache(directory_, false, /*capacity=*/2500);
  const std::string value(1000, 'v');
  const auto age = [&] {
    for (const auto& file : fs::directory_iterator(directory_)) {
      fs::last_write_time(file, file.last_write_time() - std::chrono::hours(1));
    }
  };
  cache.Store("used", value);
  std::ofstream(directory_ / "0123456789abcdef") << value << value << value;
  age();
  cache.Store("unused", value);
  age();
  EXPECT_EQ(cache.Load("used"), value);
  cache.Store("new", value);
  EXPECT_EQ(cache.Load("unused"), std::nullopt);
  EXPECT_EQ(cache.Load("used"), value);
  EXPECT_EQ(cache.Load("new"), value);
  EXPECT_TRUE(fs::exists(directory_ / "0123456789abcdef"));
}

TEST_F(DiskCaches, WriteNothingWhereTheyMayNotOrCannot) {
  DiskCache(directory_, true).Store("key", "value");
  EXPECT_FALSE(fs::exists(directory_));
  cache_.Store("key", "value");
  const DiskCache below_a_file(OnlyFile() / "more", false);
  below_a_file.Store("key", "value");
  EXPECT_EQ(below_a_file.LoadOrMake("key", [] { return "made"; }, Forever), "made");
}

}  // namespace
}  // namespace xla_coll::cache
