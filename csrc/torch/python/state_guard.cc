// Checks that the Python state which a plan was traced from, such as globals, is still the same.
// torch_triton_ffi/plan/state.py is the Python half, and trace/state_watch.py finds that state.
//
// Note [Signals]
// Comparing Python values needs the GIL. So each place is paired with a signal: a word of memory
// that changes whenever the place may have changed. It is a dict's or a class's version, or the
// pointer in a closure cell or a slot. A warm call only reads the signals, and takes the GIL to
// compare values for those that have moved. A place that has no signal, such as an item of a list,
// is compared on every call.
//
// Everything from Python is borrowed, because the garbage collector cannot see references from
// here. The PlanCache keeps those objects alive for as long as a call may be looking at them.
#include "python/python_call.h"

#include <c10/util/ScopeExit.h>
#include <structmember.h>
#include <torch/csrc/Device.h>

#include <deque>
#include <map>

namespace tff {
namespace {

// Mirrors Kind in torch_triton_ffi/plan/state.py.
enum class PlaceKind { kItem, kClassAttribute, kField, kCallOnDict, kCall, kTensorMetadata };

// The value of a place that holds nothing, or that cannot be read. It is never released.
py::handle absent;

// VersionOfDict gives the signal for the item of `key`, or for every item if `key` is null.
#if PY_VERSION_HEX < 0x030C0000
const void* VersionOfDict(PyObject* dict, PyObject*) {
  return &reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
}
#else
// From Python 3.12 on, a watcher counts the changes. It can tell a name that some plan has read
// from the rest of a script's globals, which change all the time. Both tables below go by hashes,
// and a collision only costs a comparison of values.
struct ChangeCounts {
  std::atomic<uint64_t> of_any_item, of_read_names;
};

ChangeCounts& CountsOf(PyObject* dict) {
  static ChangeCounts counts[1021];
  return counts[reinterpret_cast<uintptr_t>(dict) / 16 % std::size(counts)];
}

bool IsName(PyObject* key) { return key != nullptr && PyUnicode_CheckExact(key); }

bool& WasRead(PyObject* dict, PyObject* name) {
  static bool flags[1 << 16];
  const uintptr_t hash = PyObject_Hash(name) ^ (reinterpret_cast<uintptr_t>(dict) / 16);
  return flags[hash % std::size(flags)];
}

int OnDictEvent(PyDict_WatchEvent, PyObject* dict, PyObject* key, PyObject*) {
  const auto increment = [](std::atomic<uint64_t>& count) {  // The GIL makes this atomic.
    count.store(count.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  };
  ChangeCounts& counts = CountsOf(dict);
  increment(counts.of_any_item);
  if (!IsName(key) || WasRead(dict, key)) increment(counts.of_read_names);
  return 0;
}

const void* VersionOfDict(PyObject* dict, PyObject* key) {
  static const int watcher = PyDict_AddWatcher(OnDictEvent);
  if (watcher < 0 || PyDict_Watch(watcher, dict) < 0) {  // Python allows only a few watchers.
    PyErr_Clear();
    return nullptr;
  }
#if PY_VERSION_HEX >= 0x030D0000
  // An object keeps its attributes inside itself, where some assignments reach no watcher. A key
  // that is no string moves them into the dict for good.
  if (reinterpret_cast<PyDictObject*>(dict)->ma_values != nullptr) {
    if (PyDict_SetItem(dict, Py_None, Py_None) < 0 || PyDict_DelItem(dict, Py_None) < 0) {
      throw py::error_already_set();
    }
  }
#endif
  if (!IsName(key)) return &CountsOf(dict).of_any_item;
  WasRead(dict, key) = true;
  return &CountsOf(dict).of_read_names;
}
#endif

// One place where Python keeps a value. See Kind in state.py for the holders and keys.
class PythonPlace {
 public:
  PythonPlace(int kind, py::handle holder, py::handle key)
      : kind_(static_cast<PlaceKind>(kind)), holder_(holder.ptr()), key_(key.ptr()) {
    if (kind_ == PlaceKind::kField) field_ = FindField();
  }

  // The value that is there now. Only a call, or the hash of a key, can run Python code.
  py::object Fetch() const {
    PyObject* value = NewReference();
    if (value != nullptr) return py::reinterpret_steal<py::object>(value);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
    PyErr_Clear();
    return py::reinterpret_borrow<py::object>(absent);
  }

  // The address of the place's signal, or null if it has none.
  const void* Signal() const {
    switch (kind_) {
      case PlaceKind::kItem:
        return VersionOfDict(holder_, key_);
      case PlaceKind::kCallOnDict:
        return VersionOfDict(holder_, nullptr);
      case PlaceKind::kClassAttribute:
        // This tag has 32 bits, and is followed by padding that never changes.
        return &reinterpret_cast<PyTypeObject*>(holder_)->tp_version_tag;
      default:
        return field_;
    }
  }

  // Whether this place is `tuple(list)`, and the list has the very objects in `items`. That is much
  // quicker to find out than Fetch is for a long list.
  bool IsListOf(PyObject* items) const {
    const bool is_contents = kind_ == PlaceKind::kCall && PyList_CheckExact(holder_) &&
                             ItemsOf(key_)[0] == reinterpret_cast<PyObject*>(&PyTuple_Type);
    return is_contents && PyTuple_Check(items) &&
           std::ranges::equal(ItemsOf(holder_), ItemsOf(items));
  }

  // Whether this place is a tensor's metadata, and Fetch would give bytes equal to `bytes`.
  bool HasMetadata(PyObject* bytes) const {
    if (kind_ != PlaceKind::kTensorMetadata || !PyBytes_CheckExact(bytes)) return false;
    const TensorMetadata words = MetadataOf(THPVariable_Unpack(holder_));
    return PyBytes_GET_SIZE(bytes) == static_cast<Py_ssize_t>(words.size_in_bytes()) &&
           std::memcmp(PyBytes_AS_STRING(bytes), words.data(), words.size_in_bytes()) == 0;
  }

  // A class has the version 0 after a change, and for good once Python has run out of versions.
  bool CanTrust(uint64_t signal) const {
    return kind_ != PlaceKind::kClassAttribute || static_cast<uint32_t>(signal) != 0;
  }

 private:
  PyObject* NewReference() const {
    switch (kind_) {
      case PlaceKind::kItem:
        return Py_XNewRef(PyDict_GetItemWithError(holder_, key_));
      case PlaceKind::kClassAttribute:
        return Py_XNewRef(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(holder_), key_));
      case PlaceKind::kField:
        return field_ == nullptr ? nullptr : Py_XNewRef(*field_);
      case PlaceKind::kTensorMetadata: {
        const TensorMetadata words = MetadataOf(THPVariable_Unpack(holder_));
        return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()),
                                         words.size_in_bytes());
      }
      default:
        const auto function_and_arguments = ItemsOf(key_);
        c10::SmallVector<PyObject*, 4> arguments{holder_};
        arguments.append(function_and_arguments.begin() + 1, function_and_arguments.end());
        return PyObject_Vectorcall(function_and_arguments[0], arguments.data(), arguments.size(),
                                   nullptr);
    }
  }

  PyObject** FindField() const {
    if (Py_IS_TYPE(key_, &PyMemberDescr_Type)) {
      const PyMemberDef& member = *reinterpret_cast<PyMemberDescrObject*>(key_)->d_member;
      const bool is_pointer = member.type == T_OBJECT || member.type == T_OBJECT_EX;
      if (!is_pointer || !PyObject_TypeCheck(holder_, PyDescr_TYPE(key_))) return nullptr;
      return reinterpret_cast<PyObject**>(reinterpret_cast<char*>(holder_) + member.offset);
    }
    const std::string_view name = ReadText(key_).value();
    if (name == "__class__") return reinterpret_cast<PyObject**>(&holder_->ob_type);
    if (name == "__dict__") {
      Py_XDECREF(PyObject_GenericGetDict(holder_, nullptr));  // Python makes the dict on first use.
      PyErr_Clear();
      return _PyObject_GetDictPtr(holder_);
    }
    if (PyCell_Check(holder_)) return &reinterpret_cast<PyCellObject*>(holder_)->ob_ref;
    TORCH_CHECK_TYPE(PyFunction_Check(holder_), "expected a cell or a function");
    auto* function = reinterpret_cast<PyFunctionObject*>(holder_);
    return name == "__code__"       ? &function->func_code
           : name == "__defaults__" ? &function->func_defaults
                                    : &function->func_kwdefaults;
  }

  PlaceKind kind_;
  PyObject* holder_;
  PyObject* key_;
  PyObject** field_ = nullptr;
};

std::optional<int64_t> BitsOfNumber(PyObject* object) {
  if (PyFloat_CheckExact(object)) return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object));
  return ReadInt(object);
}

// Whether two values are one object, or immutable and equal. It runs no Python code.
bool IsSameValue(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (Py_TYPE(a)->tp_dictoffset != 0) return false;
  if (PyFloat_Check(a)) {
    return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(a)) ==
           std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(b));
  }
  if (PyMethod_Check(a)) {
    return PyMethod_GET_FUNCTION(a) == PyMethod_GET_FUNCTION(b) &&
           PyMethod_GET_SELF(a) == PyMethod_GET_SELF(b);
  }
  if (PyLong_CheckExact(a) || PyUnicode_CheckExact(a) || PyBytes_CheckExact(a) ||
      THPDevice_Check(a)) {
    return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
  }
  return PyTuple_Check(a) && std::ranges::equal(ItemsOf(a), ItemsOf(b), IsSameValue);
}

// The native form of the reads of one cache entry.
class StateGuard {
 public:
  // Each of `reads` is (kind, holder, key, value, is_variable). `latest` has an item for each.
  StateGuard(py::list reads, py::list latest) : latest_(latest.ptr()) {
    std::map<const void*, std::vector<const Read*>> by_signal;
    for (const py::handle read : reads) {
      const auto fields = ItemsOf(read.ptr());
      const PythonPlace place(py::handle(fields[0]).cast<int>(), fields[1], fields[2]);
      reads_.emplace_back(place, fields[3], fields[4] == Py_True, reads_.size());
      by_signal[place.Signal()].push_back(&reads_.back());
    }
    unsignalled_ = std::move(by_signal[nullptr]);
    by_signal.erase(nullptr);
    signals_ = std::vector<Signal>(by_signal.size());
    for (auto& [address, group] : by_signal) {
      signals_[groups_.size()].address = static_cast<const uint64_t*>(address);
      groups_.push_back(std::move(group));
    }
  }

  // Whether every place still has its value. Any thread may ask, with or without the GIL.
  bool Holds() {
    bool must_compare = !unsignalled_.empty();
    for (const Signal& signal : signals_) {
      const uint64_t now = signal.Now();
      if (now == signal.when_same.load(std::memory_order_acquire)) continue;
      if (now == signal.when_changed.load(std::memory_order_relaxed)) return false;
      must_compare = true;
    }
    return !must_compare || Compare();
  }

  // Compares every value whatever the signals say, and returns the positions of the changed ones.
  py::list ChangedReads() {
    py::list changed;
    for (const Read& read : reads_) {
      if (!IsUnchanged(read)) changed.append(read.position);
    }
    for (Signal& signal : signals_) signal.when_same = signal.when_changed = kNever;
    return changed;
  }

  // Where a plan finds the bits of a variable, which are up to date after Holds.
  const void* VariableAt(size_t position) const { return &reads_.at(position).bits; }

 private:
  static constexpr uint64_t kNever = ~uint64_t{0};

  struct Read {
    Read(PythonPlace place, PyObject* value, bool is_variable, size_t position)
        : place(place), value(value), is_variable(is_variable), position(position) {}

    PythonPlace place;
    PyObject* value;
    bool is_variable;
    size_t position;
    mutable std::atomic<int64_t> bits = 0;
  };

  struct Signal {
    uint64_t Now() const {
      using Word [[gnu::may_alias]] = uint64_t;
      return __atomic_load_n(reinterpret_cast<const Word*>(address), __ATOMIC_RELAXED);
    }

    const uint64_t* address;
    // What the signal showed when its places were last found the same, and last found changed.
    std::atomic<uint64_t> when_same = kNever, when_changed = kNever;
  };

  [[gnu::noinline]] bool Compare() {
    // Torch's and pybind11's own guards look their state up first, which takes as long again.
    const auto release =
        c10::make_scope_exit([previous = PyGILState_Ensure()] { PyGILState_Release(previous); });
    const auto is_unchanged = [&](const Read* read) { return IsUnchanged(*read); };
    for (size_t i = 0; i < signals_.size(); ++i) {
      Signal& signal = signals_[i];
      const uint64_t before = signal.Now();
      if (before == signal.when_same) continue;
      signal.when_same.store(kNever, std::memory_order_relaxed);
      const bool is_same = std::ranges::all_of(groups_[i], is_unchanged);
      // The hash of a key may have run Python, and let another thread change the dict.
      if (signal.Now() == before && groups_[i][0]->place.CanTrust(before)) {
        (is_same ? signal.when_same : signal.when_changed).store(before, std::memory_order_release);
      }
      if (!is_same) return false;
    }
    return std::ranges::all_of(unsignalled_, is_unchanged);
  }

  bool IsUnchanged(const Read& read) {
    if (read.place.HasMetadata(read.value) || read.place.IsListOf(read.value)) return true;
    py::object now = read.place.Fetch();
    if (read.is_variable) {
      const std::optional<int64_t> bits = BitsOfNumber(now.ptr());
      if (!bits || Py_TYPE(now.ptr()) != Py_TYPE(read.value)) return false;
      read.bits.store(*bits, std::memory_order_relaxed);
    } else if (!IsSameValue(now.ptr(), read.value)) {
      return false;
    }
    // A signal may be this value's address, so no other object must ever get that address.
    if (PyList_GET_ITEM(latest_, read.position) != now.ptr()) {
      PyList_SetItem(latest_, read.position, now.release().ptr());
    }
    return true;
  }

  std::vector<Signal> signals_;
  std::vector<const Read*> unsignalled_;
  std::vector<std::vector<const Read*>> groups_;  // The reads that each signal stands for.
  std::deque<Read> reads_;
  PyObject* latest_;
};

}  // namespace

void DefineStateFunctions(py::module_& module) {
  absent = py::handle(reinterpret_cast<PyObject*>(&PyBaseObject_Type))().release();
  module.attr("ABSENT") = absent;
  module.def("fetch", [](int kind, py::handle holder, py::handle key) {
    return PythonPlace(kind, holder, key).Fetch();
  });
  module.def("is_same_value",
             [](py::handle a, py::handle b) { return IsSameValue(a.ptr(), b.ptr()); });
  module.def("state_guard", [](py::list reads, py::list latest) {
    const auto guard = std::make_shared<StateGuard>(reads, latest);
    const auto variable_at = [guard](size_t position) {
      return AddressOf(guard->VariableAt(position));
    };
    return py::make_tuple(
        ThroughTvmFfi(tvm::ffi::Function::FromTyped([guard] { return guard->Holds(); })),
        py::cpp_function([guard] { return guard->ChangedReads(); }), py::cpp_function(variable_at));
  });
}

}  // namespace tff
