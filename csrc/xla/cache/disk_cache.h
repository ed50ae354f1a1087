// Results of compiling, kept in a directory that any number of processes may share.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace xla_coll::cache {

// A file holds a header with the format's version, its whole key, the value and a checksum. So no
// collision, torn write or other program's file is ever taken for an entry.
//
// Once the entries take more than `capacity` bytes, those that were used longest ago are removed.
class DiskCache {
 public:
  // Gets how long this process has waited for another, and says whether to go on waiting.
  using Patience = std::function<bool(std::chrono::milliseconds)>;

  DiskCache(std::filesystem::path directory, bool is_read_only, uintmax_t capacity = 4ULL << 30)
      : directory_(std::move(directory)), is_read_only_(is_read_only), capacity_(capacity) {}

  // The one that XLA_COLL_CACHE_DIR or torch_xla's variables ask for, if any.
  static std::optional<DiskCache> FromEnvironment();

  bool is_read_only() const { return is_read_only_; }

  std::optional<std::string> Load(std::string_view key) const;
  // Does nothing if the directory cannot be written, since the caller has its result anyway.
  void Store(std::string_view key, std::string_view value) const;
  // Loads the value, or else makes and stores it. If another process is making it, this one waits
  // for that until Ctrl-C or the end of its patience, and then makes the value too.
  std::string LoadOrMake(std::string_view key, const std::function<std::string()>& make,
                         const Patience& patience) const;

 private:
  std::filesystem::path PathOf(std::string_view key) const;
  void Evict() const;

  std::filesystem::path directory_;
  bool is_read_only_;
  uintmax_t capacity_;
};

// What XLA's code depends on, beside a module, its options and XLA's flags: the processor, and the
// number of cores that work is divided among.
std::string DescribeTarget();

}  // namespace xla_coll::cache
