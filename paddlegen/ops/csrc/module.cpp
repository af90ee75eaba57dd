// The Python module: it copies numbers into a call's fields, and runs the kernel without the GIL.
#include <Python.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <new>
#include <vector>

#include "threads.h"

namespace paddlegen {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Those that this processor has, the fastest first.
const std::vector<InstructionSet> instruction_sets = [] {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) sets.push_back({"avx512-vnni", &kAvx512Vnni});
      sets.push_back({"avx512", &kAvx512});
    }
    sets.push_back({"avx2", &kAvx2});
  }
#endif
  sets.push_back({"generic", &kGeneric});
  return sets;
}();

std::atomic<const Kernels*> chosen{instruction_sets[0].kernels};

// Returns how many fields the call took.
template <class Call>
Int make_call(void (*kernel)(const Call&), const Int* fields) {
  Call call;
  std::memcpy(&call, fields, sizeof call);
  kernel(call);
  return sizeof call / sizeof(Int);
}

template <class Call>
PyObject* run(void (*kernel)(const Call&), PyObject* const* arguments, Py_ssize_t count) {
  static_assert(sizeof(void*) == sizeof(Int) && sizeof(Call) % sizeof(Int) == 0, "fields take eight bytes each");
  Int fields[sizeof(Call) / sizeof(Int)];
  if (count * sizeof(Int) != sizeof(Call)) {
    return PyErr_Format(PyExc_TypeError, "The kernels are from another version of paddlegen. Install it again.");
  }
  for (Py_ssize_t index = 0; index < count; ++index) {
    if (PyFloat_CheckExact(arguments[index])) {
      const double value = PyFloat_AsDouble(arguments[index]);
      std::memcpy(&fields[index], &value, sizeof value);
    } else if ((fields[index] = PyLong_AsLongLong(arguments[index])) == -1 && PyErr_Occurred()) {
      return nullptr;
    }
  }
  bool out_of_memory = false;
  Py_BEGIN_ALLOW_THREADS
  try {
    make_call(kernel, fields);
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  Py_END_ALLOW_THREADS
  if (out_of_memory) return PyErr_NoMemory();
  Py_RETURN_NONE;
}

template <auto kKernel>
PyObject* run_chosen(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return run(chosen.load()->*kKernel, arguments, count);
}

PyObject* run_pack(PyObject*, PyObject* const* arguments, Py_ssize_t count) { return run(pack, arguments, count); }

void replay(const ReplayCall& call) {
  const Kernels& kernels = *chosen.load();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
  Int& at = call.table[0];
  do {
    const Int kind = call.table[at++];
    const Int* fields = call.table + at;
    at += kind == kLinear ? make_call(kernels.linear, fields)
          : kind == kNorm ? make_call(kernels.norm, fields)
                          : make_call(kernels.attend, fields);
  } while (at < call.size && std::chrono::steady_clock::now() < deadline);
}

PyObject* run_replay(PyObject*, PyObject* const* arguments, Py_ssize_t count) { return run(replay, arguments, count); }

PyObject* list_instruction_sets(PyObject*, PyObject*) {
  PyObject* names = PyTuple_New(instruction_sets.size());
  for (size_t index = 0; names && index < instruction_sets.size(); ++index) {
    PyTuple_SetItem(names, index, PyUnicode_FromString(instruction_sets[index].name));
  }
  return names;
}

PyObject* configure(PyObject*, PyObject* arguments) {
  unsigned int set, count;
  if (!PyArg_ParseTuple(arguments, "II", &set, &count)) return nullptr;
  chosen.store(instruction_sets[set % instruction_sets.size()].kernels);
  set_threads(count);
  Py_RETURN_NONE;
}

#define KERNEL(name, function) \
  {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL, nullptr}
#define CHOSEN(name) KERNEL(#name, run_chosen<&Kernels::name>)

PyMethodDef methods[] = {
    {"instruction_sets", list_instruction_sets, METH_NOARGS, nullptr},
    {"configure", configure, METH_VARARGS, nullptr},
    KERNEL("pack", run_pack),
    KERNEL("replay", run_replay),
    CHOSEN(quantize),
    CHOSEN(embed),
    CHOSEN(linear),
    CHOSEN(norm),
    CHOSEN(attend),
    CHOSEN(logsumexp),
    CHOSEN(top_k),
    CHOSEN(draw),
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_kernels", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace paddlegen

PyMODINIT_FUNC PyInit__kernels() { return PyModule_Create(&paddlegen::module); }
