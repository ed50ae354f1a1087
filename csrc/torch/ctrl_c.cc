#include "torch/ctrl_c.h"

#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <csignal>
#include <utility>

#include "comm/process/interrupt.h"
#include "comm/process/rebind.h"
#include "core/error.h"

namespace xla_coll::pytorch {
namespace {

vectorcallfunc call_default_handler = nullptr;

PyObject* TakeInterrupt(PyObject* handler, PyObject* const* args, size_t count, PyObject* names) {
  comm::NoteInterruptTaken();
  return call_default_handler(handler, args, count, names);
}

void InstallHooks() {
  // The handler must stay the same object, since asyncio and others compare it with the present
  // one.
  const pybind11::object handler = pybind11::module_::import("_signal").attr("default_int_handler");
  call_default_handler =
      std::exchange(reinterpret_cast<PyCFunctionObject*>(handler.ptr())->vectorcall, TakeInterrupt);
  // A failure reaches Python through tensors, ops, handles, futures and autograd, some of which
  // wrap it in an error of their own. This call is the only step that they all share.
  if (void* torch = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD)) {
    comm::Rebind(torch, "PyErr_SetString", reinterpret_cast<void*>(&SetErrorUnlessInterrupted));
  }
}

}  // namespace

void SetInterruptible(bool interruptible) {
  if (call_default_handler == nullptr) InstallHooks();
  comm::SetInterruptible(interruptible);
}

void SetErrorUnlessInterrupted(PyObject* type, const char* message) {
  if (comm::InterruptIsPending()) {
    PyErr_Clear();
    if (PyErr_CheckSignals() != 0) return;  // never on another thread than the main one
  }
  PyErr_SetString(type, message);
}

std::string KeepingInterrupt(const std::function<std::string()>& body) try {
  return body();
} catch (const pybind11::error_already_set& error) {
  const pybind11::gil_scoped_acquire gil;
  if (!error.matches(PyExc_KeyboardInterrupt)) throw;
  std::raise(SIGINT);
  throw CommError("it was interrupted");
}

}  // namespace xla_coll::pytorch
