#ifndef TFF_RUNTIME_PLAN_H_
#define TFF_RUNTIME_PLAN_H_

#include <tff/detail/table.h>
#include <tff/framework.h>
#include <tvm/ffi/object.h>
#include <tvm/ffi/optional.h>

#include <bit>
#include <memory>
#include <string>
#include <vector>

#include "plan/program.h"
#include "record.h"

namespace tff {

// A layout whose sizes and strides are in registers.
class LayoutTemplate {
 public:
  explicit LayoutTemplate(const Record& record)
      : dtype_(std::bit_cast<DLDataType>(Field<int32_t>(record, "dtype"))),
        device_(Field<DLDevice>(record, "device")),
        sizes_then_strides_(ListField<int>(record, "sizes")),
        rank_(sizes_then_strides_.size()) {
    for (int stride : ListField<int>(record, "strides")) sizes_then_strides_.push_back(stride);
  }

  template <typename Use>
  void With(const int64_t* registers, Use&& use) const {
    SmallVector<int64_t, 16> values;
    for (int index : sizes_then_strides_) values.push_back(registers[index]);
    use(Layout{dtype_, device_, values.span().first(rank_), values.span().subspan(rank_)});
  }

 private:
  DLDataType dtype_;
  DLDevice device_;
  std::vector<int> sizes_then_strides_;
  size_t rank_;
};

class Replay;

class Step {
 public:
  virtual ~Step() = default;
  virtual void Run(Framework& framework, const int64_t* registers) const = 0;
  virtual bool HasVariant(const int64_t*, std::string*) const { return true; }
  virtual void AddTo(Replay&, Framework&, const int64_t*) const {}
};

struct KeySet : ffi::Object {
  Table<bool> keys;

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("tff.KeySet", KeySet, ffi::Object);
};

class KeySetRef : public ffi::ObjectRef {
 public:
  explicit KeySetRef(ffi::ObjectPtr<KeySet> keys) : ObjectRef(std::move(keys)) {}
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(KeySetRef, ffi::ObjectRef, KeySet);
};

// What a host function does, for every call on which its program's guards hold. Immutable. The
// record's format is set by torch_triton_ffi/plan/assemble.py.
class Plan {
 public:
  explicit Plan(const Record& record);

  int64_t id() const { return id_; }
  // False for a plan that only marks calls which the host must run itself.
  bool is_native() const { return is_native_; }

  // Computes the registers after the inputs.
  bool Serves(Registers& registers) const;
  // Whether each kernel from a bundle has a variant for these values. `lack` may be null.
  bool HasVariants(const int64_t* registers, std::string* miss_reason) const;
  void Run(Framework& framework, const int64_t* registers) const;
  // After a run whose host has kept the address of every slot.
  void AddLaunchesTo(Replay& replay, Framework& framework, const int64_t* registers) const;

  const Program& program() const { return program_; }

 private:
  int64_t id_;
  bool is_native_;
  int slot_count_;
  Program program_;
  // The registers that decide an autotuner's choice, and their values for which it is this plan's.
  std::vector<int> tuning_key_;
  ffi::Optional<KeySetRef> tuned_for_;
  std::vector<std::unique_ptr<const Step>> steps_;
  std::vector<const Step*> launches_;
};

}  // namespace tff

#endif  // TFF_RUNTIME_PLAN_H_
