// torch.distributed's functions wait for the handle of a blocking call and drop it, or take None in
// its place. Passing a handle through Python takes longer than a small collective, so they get
// None. Any other caller gets a handle.
#pragma once

#include <pybind11/pybind11.h>

namespace xla_coll::pytorch {

// Wraps the methods of ProcessGroup's Python class that take one tensor, or two.
void AddBlockingEntries(const pybind11::handle& process_group);

}  // namespace xla_coll::pytorch
