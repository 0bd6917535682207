// Reports the Python calls that a tracing thread makes to torch_triton_ffi/trace/code_watch.py.
//
// A profile function belongs to one thread, so no other thread can tell that a trace is running.
// This one is in C++ for two reasons: nearly all of a trace's calls are torch's own and must be
// skipped cheaply, and Python cannot put back a profiler that is written in C.
#include "python/python_call.h"

namespace tff {
namespace {

// While it lives, this thread's profile function calls `on_call(frame, builtin)` for each call in a
// file for which `watched_files[path]` is True. `builtin` is the C function that the frame is about
// to call, or None if the frame itself is starting. Watches may nest.
class Watch {
 public:
  Watch(py::handle on_call, py::handle watched_files)
      : on_call_(on_call),
        watched_files_(watched_files),
        outer_(std::exchange(current_, this)),
        previous_(Thread().c_profilefunc),
        profiler_(previous_ == OnEvent ? outer_->profiler_ : previous_),
        profiler_state_(py::reinterpret_borrow<py::object>(Thread().c_profileobj)) {
    PyEval_SetProfile(OnEvent, profiler_state_.ptr());
  }

  ~Watch() {
    if (IsWatching()) PyEval_SetProfile(previous_, profiler_state_.ptr());
    current_ = outer_;
  }

  // False once the watched code has set a profile function of its own.
  static bool IsWatching() { return Thread().c_profilefunc == OnEvent; }

 private:
  static PyThreadState& Thread() { return *PyThreadState_Get(); }

  static int OnEvent(PyObject* state, PyFrameObject* frame, int event, PyObject* callee) {
    const Watch* watch = current_;
    if (watch == nullptr) return 0;
    if (watch->profiler_ != nullptr && watch->profiler_(state, frame, event, callee) != 0)
      return -1;
    if (event != PyTrace_CALL && event != PyTrace_C_CALL) return 0;
    return watch->Report(frame, event == PyTrace_CALL ? Py_None : callee) ? 0 : -1;
  }

  // Calls `on_call_` if the frame's file is watched. Returns false if a Python exception is set.
  bool Report(PyFrameObject* frame, PyObject* builtin) const {
    PyCodeObject* code = PyFrame_GetCode(frame);
    const auto is_watched = py::reinterpret_steal<py::object>(
        PyObject_GetItem(watched_files_.ptr(), code->co_filename));
    Py_DECREF(code);
    if (is_watched.ptr() != Py_True) return bool(is_watched);
    return bool(py::reinterpret_steal<py::object>(
        PyObject_CallFunctionObjArgs(on_call_.ptr(), frame, builtin, nullptr)));
  }

  static inline thread_local const Watch* current_ = nullptr;

  py::handle on_call_, watched_files_;
  // The enclosing watch and the previous profile function, which the destructor restores.
  const Watch* outer_;
  Py_tracefunc previous_;
  // The user's profiler, which still gets every event.
  Py_tracefunc profiler_;
  py::object profiler_state_;
};

}  // namespace

py::object CallWatched(py::handle function, py::handle on_call, py::handle watched_files) {
  const char* const kBlind = "a debugger or a profiler hides its calls";
  // Python reports no calls while a debugger's own callback runs, as at pdb's prompt.
  TORCH_CHECK(PyThreadState_Get()->tracing == 0, kBlind);
  const Watch watch(on_call, watched_files);
  py::object result = function();
  TORCH_CHECK(Watch::IsWatching(), kBlind);
  return result;
}

}  // namespace tff
