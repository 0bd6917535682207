#pragma once

#include "python/python_call.h"

#include <torch/csrc/Device.h>

#include "framework/torch_framework.h"

namespace tff {

// The classes that decide how a launcher reads an argument. torch_triton_ffi/trace/arguments.py
// describes them, and the launcher's fields keep them alive.
struct LauncherTypes {
  explicit LauncherTypes(py::dict fields)
      : constants(fields["constant_types"].ptr()),
        numpy_floats(fields["numpy_floats"].ptr()),
        numpy_ints(fields["numpy_ints"].ptr()),
        kinds(fields["kinds_of_types"].ptr()) {}

  py::handle constants, numpy_floats, numpy_ints;
  // Maps any other class to True if its instances are compared by identity, or to False if plans
  // cannot take them. If they are read by value, it gives the names of their slots.
  py::handle kinds;
};

// Gives a framework the arguments of a call that has no schema. Inputs, in
// torch_triton_ffi/trace/inputs.py, reads them in the same order.
class ArgumentReader {
 public:
  ArgumentReader(TorchFramework& framework, const LauncherTypes& types)
      : framework_(framework), types_(types) {}

  void Read(const PythonCall& call) {
    framework_.AddList(call.keyword_count());
    for (size_t i = 0; i < call.keyword_count(); ++i) Read(PyTuple_GET_ITEM(call.keywords, i), 0);
    for (PyObject* value : call.all()) Read(value, 0);
  }

  bool has_cuda_tensor = false;
  // Whether there is a tensor subclass or a forward-mode tangent, either of which must see each
  // torch call that the function makes.
  bool has_special_tensor = false;
  // The type of an argument that no plan can take, if there is one.
  PyTypeObject* unsupported = nullptr;

 private:
  static constexpr int kDeepest = 32;

  void Read(PyObject* object, int depth) {
    if (THPVariable_CheckExact(object)) {
      ReadTensor(THPVariable_Unpack(object));
    } else if (const std::optional<int64_t> number = ReadInt(object)) {
      framework_.AddInt(*number);
    } else if (object == Py_None) {
      framework_.Add({});
    } else if (PyBool_Check(object)) {
      framework_.Add(object == Py_True);
    } else if (PyFloat_CheckExact(object)) {
      framework_.Add(PyFloat_AS_DOUBLE(object));
    } else if (const auto text = ReadText(object)) {
      framework_.AddText(*text);
    } else if (THPDevice_Check(object)) {
      framework_.Add(reinterpret_cast<THPDevice*>(object)->device);
    } else if (depth < kDeepest && (PyList_CheckExact(object) || IsBareTuple(object))) {
      framework_.AddToken(AddressOf(Py_TYPE(object)));
      framework_.AddList(ItemsOf(object).size());
      for (PyObject* item : ItemsOf(object)) Read(item, depth + 1);
    } else if (depth < kDeepest && PyDict_CheckExact(object)) {
      ReadDict(object, depth + 1);
    } else if (IsConstant(object, types_.constants)) {
      framework_.AddToken(AddressOf(object));
    } else if (THPVariable_Check(object)) {
      ReadTensor(THPVariable_Unpack(object));
      has_special_tensor = true;
    } else if (depth >= kDeepest || !(ReadNumPyScalar(object) || ReadObject(object, depth + 1))) {
      unsupported = Py_TYPE(object);
    }
  }

  static bool IsBareTuple(PyObject* object) {
    return PyTuple_Check(object) && Py_TYPE(object)->tp_dictoffset == 0;
  }

  void ReadTensor(const at::Tensor& tensor) {
    has_cuda_tensor |= tensor.is_cuda();
    has_special_tensor |= HasTangent(tensor) || !IsPlain(*tensor.unsafeGetTensorImpl());
    framework_.AddTensor(tensor);
    // The gradients of a weight's uses are summed before its one cast is undone, and those of any
    // other tensor after its several casts are.
    if (tensor.requires_grad() && IsAutocasting()) framework_.AddContext(IsCastOnce(tensor));
  }

  static bool IsAutocasting() {
    return !c10::impl::tls_local_dispatch_key_set().excluded_.has_all(
        c10::DispatchKeySet({c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}));
  }

  void ReadDict(PyObject* dict, int depth) {
    framework_.AddToken(AddressOf(&PyDict_Type));
    framework_.AddList(PyDict_GET_SIZE(dict));
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
      if (!PyUnicode_CheckExact(key)) unsupported = &PyDict_Type;
      Read(key, depth);
      Read(value, depth);
    }
  }

  static bool HasTypeAmong(PyObject* object, py::handle types) {
    return std::ranges::count(ItemsOf(types.ptr()), reinterpret_cast<PyObject*>(Py_TYPE(object)));
  }

  bool ReadNumPyScalar(PyObject* object) {
    if (HasTypeAmong(object, types_.numpy_floats)) {
      framework_.AddToken(AddressOf(Py_TYPE(object)));
      framework_.Add(PyFloat_AsDouble(object));
      return true;
    }
    if (!HasTypeAmong(object, types_.numpy_ints)) return false;
    const std::optional<int64_t> number = ReadInt(Steal(PyNumber_Index(object)).ptr());
    if (!number) return false;
    framework_.AddToken(AddressOf(Py_TYPE(object)));
    framework_.AddInt(*number);
    return true;
  }

  // Reads a dataclass or a slice by its fields, and an object such as a module by its identity.
  bool ReadObject(PyObject* object, int depth) {
    auto* const type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    const py::object kind = Steal(PyObject_GetItem(types_.kinds.ptr(), type));
    if (kind.ptr() == Py_False) return false;
    framework_.AddToken(AddressOf(kind.ptr() == Py_True ? object : type));
    if (kind.ptr() == Py_True) return true;
    for (PyObject* name : ItemsOf(kind.ptr())) {
      const auto field = py::reinterpret_steal<py::object>(PyObject_GenericGetAttr(object, name));
      if (!field) {
        PyErr_Clear();
        return false;
      }
      Read(field.ptr(), depth);
    }
    if (Py_TYPE(object)->tp_dictoffset != 0) {
      ReadDict(Steal(PyObject_GenericGetDict(object, nullptr)).ptr(), depth);
    }
    return true;
  }

  TorchFramework& framework_;
  const LauncherTypes& types_;
};

}  // namespace tff
