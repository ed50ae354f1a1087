#include "xla/cache/disk_cache.h"

#include <cpuid.h>
#include <fcntl.h>
#include <sched.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <random>
#include <thread>

#include "comm/shm/descriptor.h"
#include "core/error.h"

namespace xla_coll::cache {
namespace {

constexpr int kFormatVersion = 1;
constexpr std::chrono::minutes kMaxWait{5};
constexpr std::chrono::milliseconds kPollTime{2};

std::string Variable(const char* name) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): torch_xla and XLA read them the same way
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string Digest(std::string_view bytes) {
  return Cat(std::hex, std::setfill('0'), std::setw(16), std::hash<std::string_view>()(bytes));
}

// All of a file that precedes the checksum, and then the value.
std::string Prefix(std::string_view key) {
  return Cat("xla_coll compile cache ", kFormatVersion, "\n", key.size(), "\n", key);
}

// The right to make one entry: a lock on a byte of a file, which the kernel drops if its process
// dies. Where it cannot be had, several processes make the entry, which is merely slower.
class Claim {
 public:
  Claim(const std::filesystem::path& path, std::string_view key)
      : file_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)),
        byte_(static_cast<off_t>(std::hash<std::string_view>()(key) >> 2)) {
    const auto deadline = std::chrono::steady_clock::now() + kMaxWait;
    while (!Set(F_WRLCK) && errno == EAGAIN && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(kPollTime);
    }
  }
  // Closing would not do, since a forked child may hold the file too.
  ~Claim() { Set(F_UNLCK); }

 private:
  bool Set(short type) const {
    struct flock lock{.l_type = type, .l_whence = SEEK_SET, .l_start = byte_, .l_len = 1};
    return fcntl(file_.get(), F_OFD_SETLK, &lock) == 0;
  }

  comm::Descriptor file_;
  off_t byte_;
};

}  // namespace

std::optional<DiskCache> DiskCache::FromEnvironment() {
  // XLA dumps only what it compiles.
  if (Variable("XLA_FLAGS").find("--xla_dump_") != std::string::npos) return std::nullopt;
  if (const std::string own = Variable("XLA_COLL_CACHE_DIR"); !own.empty()) {
    return DiskCache(own, /*is_read_only=*/false);
  }
  const std::filesystem::path directory = Variable("XLA_PERSISTENT_CACHE_PATH");
  if (directory.empty()) return std::nullopt;
  const std::string read_only = Variable("XLA_PERSISTENT_CACHE_READ_ONLY");
  return DiskCache(directory / "xla_coll",
                   !read_only.empty() && read_only != "0" && read_only != "false");
}

std::filesystem::path DiskCache::PathOf(std::string_view key) const {
  return directory_ / Digest(key);
}

std::optional<std::string> DiskCache::Load(std::string_view key) const {
  std::ostringstream contents;
  contents << std::ifstream(PathOf(key), std::ios::binary).rdbuf();
  std::string_view rest = contents.view();
  const std::string prefix = Prefix(key);
  const size_t digest_bytes = Digest("").size();
  if (!rest.starts_with(prefix) || rest.size() < prefix.size() + digest_bytes) return std::nullopt;
  rest.remove_prefix(prefix.size());
  const std::string_view value = rest.substr(digest_bytes);
  return rest.starts_with(Digest(value)) ? std::optional<std::string>(value) : std::nullopt;
}

void DiskCache::Store(std::string_view key, std::string_view value) const {
  if (is_read_only_) return;
  std::error_code ignored;
  std::filesystem::create_directories(directory_, ignored);
  const std::filesystem::path path = PathOf(key);
  const std::filesystem::path draft = Cat(path.string(), ".", std::random_device()());
  if ((std::ofstream(draft, std::ios::binary) << Prefix(key) << Digest(value) << value).flush()) {
    std::filesystem::rename(draft, path, ignored);
  }
  std::filesystem::remove(draft, ignored);
}

std::string DiskCache::LoadOrMake(std::string_view key,
                                  const std::function<std::string()>& make) const {
  if (auto stored = Load(key)) return std::move(*stored);
  if (is_read_only_) return make();
  std::error_code ignored;
  std::filesystem::create_directories(directory_, ignored);
  const Claim claim(directory_ / "locks", key);
  if (auto stored = Load(key)) return std::move(*stored);
  std::string value = make();
  Store(key, value);
  return value;
}

std::string DescribeTarget() {
  std::ostringstream text;
  // The vendor, the model, the features, and the registers that the kernel saves.
  constexpr std::array<std::pair<unsigned, unsigned>, 7> kLeaves = {
      {{0, 0}, {1, 0}, {7, 0}, {7, 1}, {0xD, 0}, {0xD, 1}, {0x80000001, 0}}};
  for (const auto& [leaf, subleaf] : kLeaves) {
    std::array<unsigned, 4> words{};
    __get_cpuid_count(leaf, subleaf, words.data(), &words[1], &words[2], &words[3]);
    if (leaf == 1) words[1] = 0;  // it names the core that asks
    text << Join(words) << ';';
  }
  cpu_set_t cores;
  CPU_ZERO(&cores);
  sched_getaffinity(0, sizeof(cores), &cores);
  text << CPU_COUNT(&cores);
  for (const char* name : {"NPROC", "PJRT_NPROC"}) text << std::quoted(Variable(name));
  return std::move(text).str();
}

}  // namespace xla_coll::cache
