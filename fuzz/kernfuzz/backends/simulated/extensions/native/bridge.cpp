#include "bridge.h"

#include <torch/csrc/utils/pybind.h>

#include <cstdarg>

namespace kernfuzz {
namespace {

constexpr const char* MODULE = "kernfuzz.backends.simulated.extensions.runtime";
constexpr long long FAILED = 999;  // cudaErrorUnknown

// A thread that C++ started must not wait for the GIL: the thread that joins it may be the holder.
bool reaches_python() { return Py_IsInitialized() && PyGILState_GetThisThreadState(); }

// With the GIL held. Gives nothing for an exception that cannot be thrown, which Python has kept.
py::object answer(const char* name, PyObject* arguments) {
  auto owned = py::reinterpret_steal<py::object>(arguments);
  auto module = py::reinterpret_steal<py::object>(owned ? PyImport_ImportModule(MODULE) : nullptr);
  PyObject* result = module ? PyObject_CallMethod(module.ptr(), "answer", "sO", name, arguments) : nullptr;
  if (!result && may_throw && !std::uncaught_exceptions()) throw py::error_already_set();
  if (!result) PyErr_Clear();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace

// Python reads it when a call is over.
extern "C" {
bool kernfuzz_refused_a_thread = false;
}

long long ask(const char* name, const char* format, ...) {
  if (!Py_IsInitialized()) return 0;  // a static destructor
  if (!reaches_python()) return kernfuzz_refused_a_thread = true, FAILED;
  py::gil_scoped_acquire gil;
  va_list values;
  va_start(values, format);
  PyObject* arguments = Py_VaBuildValue(format, values);
  va_end(values);
  py::object result = answer(name, arguments);
  return !result ? FAILED : result.is_none() ? 0 : PyLong_AsLongLong(result.ptr());
}

void throws() {
  if (!reaches_python() || std::current_exception()) return;  // a handler only passes on another's
  py::gil_scoped_acquire gil;
  py::error_scope kept;
  ask("throws", "()");
}

}  // namespace kernfuzz
