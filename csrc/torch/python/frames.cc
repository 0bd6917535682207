// Reads and changes running Python frames, for a trace. This is the only file that uses CPython's
// internal frame layout.
#include "python/python_call.h"

#include <frameobject.h>

// The frame layout is known up to Python 3.14. A later Python still builds, but traces nothing.
#define TFF_KNOWS_FRAMES (PY_VERSION_HEX < 0x030F0000)

#if TFF_KNOWS_FRAMES && PY_VERSION_HEX >= 0x030B0000
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#endif
#undef Py_BUILD_CORE
#endif

namespace tff {
namespace {

#if TFF_KNOWS_FRAMES
PyFrameObject& AsFrame(py::handle frame) {
  TORCH_CHECK_TYPE(PyFrame_Check(frame.ptr()), "expected a frame");
  return *reinterpret_cast<PyFrameObject*>(frame.ptr());
}

// Makes one running frame look up builtins in another dict, which must never be freed. No other
// frame is affected, not even one of the same function.
void SetFrameBuiltins(py::handle frame, py::dict builtins) {
#if PY_VERSION_HEX < 0x030B0000
  Py_SETREF(AsFrame(frame).f_builtins, Py_NewRef(builtins.ptr()));
#else
  AsFrame(frame).f_frame->f_builtins = builtins.ptr();  // The frame holds a borrowed reference.
#endif
}

// A frame's slots are its local variables, then its cells, and then its stack. The caller must know
// that the slot is in use: see torch_triton_ffi/user_code/stack.py.
uintptr_t& FrameSlot(py::handle frame, size_t index) {
#if PY_VERSION_HEX < 0x030B0000
  return reinterpret_cast<uintptr_t*>(AsFrame(frame).f_localsplus)[index];
#else
  return reinterpret_cast<uintptr_t*>(AsFrame(frame).f_frame->localsplus)[index];
#endif
}

// From Python 3.14 on, the low bits of a slot mark a borrowed reference, or an int with no object.
constexpr uintptr_t kBorrowedTag = 1, kIntTag = 3;

PyObject* ObjectInSlot(uintptr_t slot) {
  return (slot & kIntTag) == kIntTag ? nullptr : reinterpret_cast<PyObject*>(slot & ~kBorrowedTag);
}

// The objects in a range of slots. Empty slots, which CPython uses in calls, are left out.
py::list ReadFrameSlots(py::handle frame, size_t start, size_t stop) {
  py::list objects;
  for (size_t index = start; index < stop; ++index) {
    if (PyObject* object = ObjectInSlot(FrameSlot(frame, index))) objects.append(object);
  }
  return objects;
}

void WriteFrameSlot(py::handle frame, size_t index, py::handle value) {
  const uintptr_t old =
      std::exchange(FrameSlot(frame, index), reinterpret_cast<uintptr_t>(value.inc_ref().ptr()));
  if ((old & kBorrowedTag) == 0) Py_XDECREF(ObjectInSlot(old));
}
#endif

}  // namespace

void DefineFrameFunctions(py::module_& module) {
  module.attr("knows_frames") = static_cast<bool>(TFF_KNOWS_FRAMES);
#if TFF_KNOWS_FRAMES
  module.def("set_builtins", SetFrameBuiltins);
  module.def("read_frame_slots", ReadFrameSlots);
  module.def("write_frame_slot", WriteFrameSlot);
#endif
}

}  // namespace tff
