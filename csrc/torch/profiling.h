#pragma once

#include <ATen/record_function.h>

#include "core/call.h"
#include "core/error.h"

// Shows the rest of the scope in torch.profiler as xla_coll:<kind>, with the tensors' sizes.
#define XLA_COLL_PROFILE(kind, tensors)                          \
  RECORD_FUNCTION(::xla_coll::Cat("xla_coll:", Info(kind).name), \
                  std::vector<c10::IValue>((tensors).begin(), (tensors).end()))
