#include "torch/c10d/blocking_entry.h"

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "torch/c10d/process_group.h"

namespace xla_coll::pytorch {
namespace {

namespace py = pybind11;

// Takes a plain host tensor, alone or in a list, or an empty list of split sizes.
bool ReadArgument(PyObject* argument, Tensors& tensors) {
  if (PyList_CheckExact(argument) && PyList_GET_SIZE(argument) < 2) {
    if (PyList_GET_SIZE(argument) == 0) return true;
    argument = PyList_GET_ITEM(argument, 0);
  }
  if (!THPVariable_CheckExact(argument)) return false;
  return tensors.emplace_back(THPVariable_Unpack(argument)).is_cpu();
}

// `call` takes the group, that many tensors, and the options.
template <typename Options, typename Body>
void AddEntry(const py::handle& type, const char* name, size_t count, Body call) {
  const auto entry =
      [count, call, stock = py::object(type.attr(name)),
       c10d =
           py::object(py::module_::import("torch.distributed.distributed_c10d").attr("__dict__"))](
          const py::args& args, const py::kwargs& kwargs) -> py::object {
    const std::span items(PySequence_Fast_ITEMS(args.ptr()), args.size());
    Tensors tensors;
    py::detail::make_caster<ProcessGroup> group;
    py::detail::make_caster<Options> options;
    if (PyEval_GetGlobals() != c10d.ptr() || !kwargs.empty() || items.size() < 3 ||
        !std::all_of(items.begin() + 1, items.end() - 1,
                     [&](PyObject* item) { return ReadArgument(item, tensors); }) ||
        tensors.size() != count || !group.load(items.front(), false) ||
        !options.load(items.back(), false) || static_cast<Options&>(options).asyncOp) {
      return stock(*args, **kwargs);
    }
    {
      const py::gil_scoped_release release;
      const WorkPtr work =
          call(static_cast<ProcessGroup&>(group), tensors, static_cast<Options&>(options));
      if (work) work->wait();  // it may be that of another device's backend
    }
    return py::none();
  };
  py::setattr(type, name, py::cpp_function(entry, py::name(name), py::is_method(type)));
}

}  // namespace

void AddBlockingEntries(const py::handle& process_group) {
  AddEntry<c10d::AllreduceOptions>(process_group, "allreduce", 1,
                                   std::mem_fn(&ProcessGroup::allreduce));
  AddEntry<c10d::BroadcastOptions>(process_group, "broadcast", 1,
                                   std::mem_fn(&ProcessGroup::broadcast));
  AddEntry<c10d::AllgatherOptions>(process_group, "_allgather_base", 2,
                                   [](auto& group, Tensors& pair, const auto& options) {
                                     return group._allgather_base(pair[0], pair[1], options);
                                   });
  AddEntry<c10d::ReduceScatterOptions>(process_group, "_reduce_scatter_base", 2,
                                       [](auto& group, Tensors& pair, const auto& options) {
                                         return group._reduce_scatter_base(pair[0], pair[1],
                                                                           options);
                                       });
  AddEntry<c10d::AllToAllOptions>(process_group, "alltoall_base", 2,
                                  [](auto& group, Tensors& pair, const auto& options) {
                                    return group.AllToAllSingle(pair[0], pair[1], {}, {}, options);
                                  });
}

}  // namespace xla_coll::pytorch
