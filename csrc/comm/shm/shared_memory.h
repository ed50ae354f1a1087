// Memory that the ranks of one host share. It is an anonymous file: it has no name by which anyone
// could open it, takes no room in /dev/shm, and goes when the last process that has it does.
#pragma once

#include <cstddef>

#include "comm/shm/descriptor.h"

namespace xla_coll::comm {

// A range of a file, mapped for reading and writing.
class Mapping {
 public:
  // `populate` maps all pages at once, which is faster than a fault for each.
  Mapping(int fd, size_t offset, size_t bytes, bool populate);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  std::byte* data_;
  size_t size_;
};

class SharedMemory {
 public:
  // A new file of zeros, with no memory behind it yet. The label shows in /proc.
  static Descriptor Create(const char* label, size_t bytes);

  // Maps the file, as long as it is now.
  explicit SharedMemory(Descriptor file);

  std::byte* data() const { return mapping_.data(); }
  size_t size() const { return mapping_.size(); }
  int fd() const { return file_.get(); }

  // Puts memory behind a range, so that a shortage is an exception here and not a bus error later.
  void Reserve(const std::byte* start, size_t bytes) const { Reserve(start - data(), bytes); }
  // The range may lie past the end of the file, which then grows.
  void Reserve(size_t offset, size_t bytes) const;

  // Takes a record lock on byte `index`, as a sign of life: the kernel drops it the moment its
  // process dies, and a forked child does not inherit it. A process does not see its own locks.
  void Lock(int index) const;
  bool IsLockedByOtherProcess(int index) const;

 private:
  Descriptor file_;
  Mapping mapping_;
};

}  // namespace xla_coll::comm
