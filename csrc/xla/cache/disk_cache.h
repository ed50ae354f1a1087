// Results of compiling, kept in a directory that any number of processes may share.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace xla_coll::cache {

// A file holds a header with the format's version, its whole key, the value and a checksum. So no
// collision, torn write or other program's file is ever taken for an entry.
class DiskCache {
 public:
  DiskCache(std::filesystem::path directory, bool is_read_only)
      : directory_(std::move(directory)), is_read_only_(is_read_only) {}

  // The one that XLA_COLL_CACHE_DIR or torch_xla's variables ask for, if any.
  static std::optional<DiskCache> FromEnvironment();

  bool is_read_only() const { return is_read_only_; }

  std::optional<std::string> Load(std::string_view key) const;
  // Does nothing if the directory cannot be written, since the caller has its result anyway.
  void Store(std::string_view key, std::string_view value) const;
  // Loads the value, or else makes and stores it. If another process is making it, this one waits
  // for that, though not for ever.
  std::string LoadOrMake(std::string_view key, const std::function<std::string()>& make) const;

 private:
  std::filesystem::path PathOf(std::string_view key) const;

  std::filesystem::path directory_;
  bool is_read_only_;
};

// What XLA's code depends on, beside a module, its options and XLA's flags: the processor, and the
// number of cores that work is divided among.
std::string DescribeTarget();

}  // namespace xla_coll::cache
