#include "comm/shm/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "comm/shm/pages.h"

namespace xla_coll::comm {
namespace {

[[noreturn]] void OutOfMemory(size_t bytes) {
  const std::string cause = std::system_category().message(errno);
  throw CommError(Cat("cannot get ", bytes >> 10, " KiB of shared memory (", cause,
                      "). Free some memory, raise the limit on memory or on file size (ulimit -v, "
                      "ulimit -f), or destroy the groups that you no longer use"));
}

struct flock LockOn(int index) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = index, .l_len = 1, .l_pid = 0};
}

}  // namespace

Mapping::Mapping(int fd, size_t offset, size_t bytes, bool populate)
    : data_(static_cast<std::byte*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                         MAP_SHARED | (populate ? MAP_POPULATE : 0), fd,
                                         static_cast<off_t>(offset)))),
      size_(bytes) {
  if (data_ == MAP_FAILED) OutOfMemory(bytes);
}

Mapping::~Mapping() { munmap(data_, size_); }

Descriptor SharedMemory::Create(const char* label, size_t bytes) {
  Descriptor file(CheckSystem(memfd_create(label, MFD_CLOEXEC), "memfd_create"));
  CheckSystem(fchmod(file.get(), S_IRUSR | S_IWUSR), "fchmod");
  if (ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) OutOfMemory(bytes);
  return file;
}

SharedMemory::SharedMemory(Descriptor file)
    : file_(std::move(file)),
      mapping_(fd(), 0, CheckSystem(lseek(fd(), 0, SEEK_END), "lseek"), /*populate=*/false) {}

void SharedMemory::Reserve(size_t offset, size_t bytes) const {
  if (!ReservePages(fd(), offset, bytes)) OutOfMemory(bytes);
}

void SharedMemory::Lock(int index) const {
  struct flock lock = LockOn(index);
  CheckSystem(fcntl(fd(), F_SETLK, &lock), "locking shared memory");
}

bool SharedMemory::IsLockedByOtherProcess(int index) const {
  struct flock lock = LockOn(index);
  CheckSystem(fcntl(fd(), F_GETLK, &lock), "testing a lock on shared memory");
  return lock.l_type != F_UNLCK;
}

}  // namespace xla_coll::comm
