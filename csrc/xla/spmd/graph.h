// What the runtime needs to know of a module that torch_xla wants partitioned.
#pragma once

#include <cstdint>
#include <string>

#include "xla/hlo/module.h"

namespace xla_coll::spmd {

// The same in all processes for the same program, whatever names and ids each gave its parts.
uint64_t Fingerprint(const hlo::Module& module);

// Whether it is the module with which torch_xla gathers a sharded tensor, to read it.
bool IsRead(const hlo::Module& module);

// For errors, as in "a read of a sharded float32[4,8]".
std::string Describe(const hlo::Module& module);

}  // namespace xla_coll::spmd
