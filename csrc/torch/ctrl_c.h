// Makes Ctrl-C come out of a wait as KeyboardInterrupt. The wait itself ends by failing its group.
// Python looks for signals only after a call has returned normally, so it would raise that failure
// first, and KeyboardInterrupt somewhere in the handler of the failure.
#pragma once

#include <Python.h>

#include <functional>
#include <string>

namespace xla_coll::pytorch {

// Says whether Python's default handler has SIGINT, so that it ends waits. Needs the GIL.
void SetInterruptible(bool interruptible);

// PyErr_SetString, except that a pending KeyboardInterrupt is set in place of the error.
void SetErrorUnlessInterrupted(PyObject* type, const char* message);

// For Python code that XLA calls, which keeps only the text of an exception. If `body` raises
// KeyboardInterrupt, that is made pending again, and CommError is thrown in its place.
std::string KeepingInterrupt(const std::function<std::string()>& body);

}  // namespace xla_coll::pytorch
