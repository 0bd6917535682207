#ifndef TFF_RUNTIME_PLAN_H_
#define TFF_RUNTIME_PLAN_H_

#include <tff/host.h>

#include <memory>
#include <vector>

#include "program.h"
#include "record.h"

namespace tff {

class Step {
 public:
  virtual ~Step() = default;
  virtual void Run(Host& host, const int64_t* registers) const = 0;
};

// What a host function does, for every call on which its program's guards hold. Immutable. The
// record's format is set by torch_triton_ffi/plan/assemble.py.
class Plan {
 public:
  explicit Plan(const Record& record);

  int64_t id() const { return id_; }
  // False for a plan that only marks calls which the host must run itself.
  bool is_native() const { return is_native_; }
  const Program& program() const { return program_; }

  void Run(Host& host, const int64_t* registers) const;

 private:
  int64_t id_;
  bool is_native_;
  int slot_count_;
  Program program_;
  std::vector<std::unique_ptr<const Step>> steps_;
};

}  // namespace tff

#endif  // TFF_RUNTIME_PLAN_H_
