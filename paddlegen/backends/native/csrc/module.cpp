// The Python extension module. It runs a list of kernel calls without the GIL.
#include <Python.h>

#include <atomic>
#include <chrono>
#include <new>
#include <optional>
#include <vector>

#include "execute.h"
#include "instruction_sets.h"
#include "threads.h"

namespace paddlegen {
namespace {

const std::vector<InstructionSet> instruction_sets = usable_instruction_sets();
std::atomic<const Kernels*> chosen{instruction_sets[0].kernels};

// run(code, start, end, frame) executes the instructions at the address `code`, and returns where it stopped.
// It stops early after 100 ms, so that Python sees a Ctrl-C. If an instruction has stalled, and must be run again, the
// result is the complement of its place.
PyObject* run(PyObject*, PyObject* arguments) {
  long long code, at, end, frame;
  if (!PyArg_ParseTuple(arguments, "LLLL", &code, &at, &end, &frame)) return nullptr;
  const Kernels& kernels = *chosen.load();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
  bool out_of_memory = false;
  std::optional<BadIndex> bad;
  Py_BEGIN_ALLOW_THREADS
  try {
    do {
      const Int* instruction = reinterpret_cast<const Int*>(code) + at;
      at += execute(kernels, instruction, reinterpret_cast<const Int*>(frame));
    } while (at < end && std::chrono::steady_clock::now() < deadline);
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  } catch (const BadIndex& error) {
    bad = error;
  } catch (const Stalled&) {
    at = ~at;
  }
  Py_END_ALLOW_THREADS
  if (out_of_memory) return PyErr_NoMemory();
  if (!bad) return PyLong_FromLongLong(at);
  const long long index = bad->index, count = bad->count;
  return PyErr_Format(PyExc_IndexError, "A table of %lld rows has no row %lld.", count, index);
}

PyObject* list_fields(PyObject*, PyObject*) { return PyUnicode_FromString(declared_fields().c_str()); }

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

PyMethodDef methods[] = {
    {"instruction_sets", list_instruction_sets, METH_NOARGS, nullptr},
    {"configure", configure, METH_VARARGS, nullptr},
    {"fields", list_fields, METH_NOARGS, nullptr},
    {"run", run, METH_VARARGS, nullptr},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_kernels", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace paddlegen

PyMODINIT_FUNC PyInit__kernels() { return PyModule_Create(&paddlegen::module); }
