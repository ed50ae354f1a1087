// The process's record of its latest calls, on all groups. docs/troubleshooting.md has the format
// of its dump.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "comm/diagnostics/summary.h"
#include "comm/diagnostics/ticks.h"
#include "comm/group_info.h"

namespace xla_coll::comm {

class Recorder {
 public:
  static constexpr size_t kCapacity = 4096;
  static constexpr int kFormatVersion = 1;

  enum class State : uint8_t { kStarted, kCompleted, kFailed };
  struct Record {
    std::shared_ptr<const GroupInfo> group;
    uint64_t sequence = 0;
    // Since the Unix epoch, so that the records of several hosts line up.
    int64_t start_ns = 0;
    int64_t end_ns = 0;
    Summary summary;
    ChannelId channel = ChannelId::kHost;
    State state = State::kStarted;
  };

  // A forked child has a new one.
  static Recorder& Get();

  // Says whose record this is, and where a failure puts it.
  void Configure(GlobalRank rank, int world_size, std::string directory);

  // Returns the number to pass to End.
  uint64_t Begin(const std::shared_ptr<const GroupInfo>& group, ChannelId channel,
                 uint64_t sequence, const Summary& summary);
  void End(uint64_t number, bool succeeded);

  // Writes rank<N>.json into `directory`, or else into the configured one, and returns its path.
  // Throws std::system_error.
  std::string Dump(const std::string& reason, std::string directory = "");

  // Oldest first.
  std::vector<Record> Records();

 private:
  // These need the lock.
  std::vector<Record> InWallTime() const;
  std::string ToJson(const std::string& reason) const;

  const Moment origin_{};
  std::mutex mutex_;
  std::vector<Record> records_ = std::vector<Record>(kCapacity);  // with their times in ticks
  uint64_t count_ = 0;
  GlobalRank rank_{};
  int world_size_ = 1;
  std::string directory_;
};

}  // namespace xla_coll::comm
