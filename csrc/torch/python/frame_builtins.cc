// Replaces the builtins of one running Python frame, for torch_triton_ffi/trace/type_tests.py.
// This is the only file that uses CPython's internal frame layout.
#include "python/python_call.h"

#include <frameobject.h>

// The frame layout is known up to Python 3.14. A later Python still builds, but a host function
// that names `type` or `isinstance` then runs as Python.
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

// Makes one running frame look up builtins in another dict, which must never be freed. No other
// frame is affected, not even one of the same function. Returns false if this Python is too new.
bool SetFrameBuiltins(py::handle frame_object, [[maybe_unused]] py::dict builtins) {
  TORCH_CHECK_TYPE(PyFrame_Check(frame_object.ptr()), "expected a frame");
  [[maybe_unused]] auto* frame = reinterpret_cast<PyFrameObject*>(frame_object.ptr());
#if PY_VERSION_HEX < 0x030B0000
  Py_SETREF(frame->f_builtins, Py_NewRef(builtins.ptr()));
#elif TFF_KNOWS_FRAMES
  frame->f_frame->f_builtins = builtins.ptr();  // The frame holds a borrowed reference.
#endif
  return TFF_KNOWS_FRAMES;
}

}  // namespace tff
