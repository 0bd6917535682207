// Reports a tracing thread's Python calls and instructions to torch_triton_ffi/trace/code_watch.py.
//
// A profile function belongs to one thread, so no other thread can tell that a trace is running.
// This one is in C++ for two reasons: nearly all of a trace's calls are torch's own and must be
// skipped cheaply, and Python cannot put back a profiler that is written in C.
#include "python/python_call.h"

namespace tff {
namespace {

PyThreadState& Thread() { return *PyThreadState_Get(); }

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

// While it lives, this thread's trace function calls `on_instruction(frame)` before each
// instruction of a frame that has asked for that. From Python 3.12 on it does nothing, because a
// trace function would slow every thread down, and `sys.monitoring` serves instead.
class InstructionWatch {
 public:
  explicit InstructionWatch(py::handle on_instruction)
      : on_instruction_(on_instruction),
        outer_(std::exchange(current_, this)),
        previous_(Thread().c_tracefunc),
        debugger_(previous_ == OnEvent ? outer_->debugger_ : previous_),
        debugger_state_(py::reinterpret_borrow<py::object>(Thread().c_traceobj)) {
    if (kIsNeeded) PyEval_SetTrace(OnEvent, debugger_state_.ptr());
  }

  ~InstructionWatch() {
    if (kIsNeeded && IsWatching()) PyEval_SetTrace(previous_, debugger_state_.ptr());
    current_ = outer_;
  }

  // False once the watched code has set a trace function of its own.
  static bool IsWatching() { return !kIsNeeded || Thread().c_tracefunc == OnEvent; }

 private:
  static constexpr bool kIsNeeded = PY_VERSION_HEX < 0x030C0000;

  static int OnEvent(PyObject* state, PyFrameObject* frame, int event, PyObject* argument) {
    const InstructionWatch* watch = current_;
    if (watch == nullptr) return 0;
    if (event != PyTrace_OPCODE) {
      return watch->debugger_ == nullptr ? 0 : watch->debugger_(state, frame, event, argument);
    }
    const auto result = py::reinterpret_steal<py::object>(
        PyObject_CallFunctionObjArgs(watch->on_instruction_.ptr(), frame, nullptr));
    return result ? 0 : -1;
  }

  static inline thread_local const InstructionWatch* current_ = nullptr;

  py::handle on_instruction_;
  const InstructionWatch* outer_;
  Py_tracefunc previous_;
  // The user's debugger or coverage tool, which still gets its events.
  Py_tracefunc debugger_;
  py::object debugger_state_;
};

}  // namespace

py::object CallWatched(py::handle function, py::handle on_call, py::handle on_instruction,
                       py::handle watched_files) {
  const char* const kBlind = "a debugger or a profiler hides its calls";
  // Python reports no calls while a debugger's own callback runs, as at pdb's prompt.
  TORCH_CHECK(Thread().tracing == 0, kBlind);
  const Watch watch(on_call, watched_files);
  const InstructionWatch instruction_watch(on_instruction);
  py::object result = function();
  TORCH_CHECK(Watch::IsWatching() && InstructionWatch::IsWatching(), kBlind);
  return result;
}

}  // namespace tff
