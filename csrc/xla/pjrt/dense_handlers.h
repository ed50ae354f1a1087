// The FFI handlers behind the custom calls of dense/replace.h.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace xla_coll::pjrt {

// Whether the process has MKL, as PyTorch's x86 wheels bring it. Products need it.
bool HasBlas();

XLA_FFI_Error* HandleMatmul(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* HandleColumnSum(XLA_FFI_CallFrame* frame);

}  // namespace xla_coll::pjrt
