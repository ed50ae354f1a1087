#pragma once

#include <string_view>

namespace xla_coll::comm {

// Points every reference that `library` (from dlopen) has to the imported function `symbol` at
// `replacement`.
void Rebind(void* library, std::string_view symbol, void* replacement);

}  // namespace xla_coll::comm
