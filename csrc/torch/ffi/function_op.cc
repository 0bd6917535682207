// The dispatcher kernel of an op that is one TVM-FFI function, such as a host function in C++.
#include "ffi/ffi_call.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/reflection/registry.h>

#include "dispatch/dispatch.h"

namespace tff {
namespace {

class FunctionKernel final : public c10::OperatorKernel {
 public:
  FunctionKernel(const c10::OperatorHandle& op, const ffi::Array<ffi::Function>& lazy)
      : function_(lazy[0]), ask_if_it_borrows_(lazy[2]), meanings_(IntMeanings(op.schema())) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    const size_t first = stack->size() - meanings_.size();
    if (!borrows_.load(std::memory_order_relaxed) && ask_if_it_borrows_().cast<bool>())
      borrows_ = true;
    FfiCall call;
    for (size_t i = 0; i < meanings_.size(); ++i) {
      try {
        const c10::IValue& value = (*stack)[first + i];
        if (value.isTensor() && borrows_.load(std::memory_order_relaxed)) {
          call.AddBorrowed(value.toTensor());
        } else {
          call.Add(Argument(call, value, meanings_[i] == IntMeaning::kDtype));
        }
      } catch (...) {
        RethrowForPython(schema.name() + ", argument '" + schema.arguments()[i].name() + "'");
      }
    }
    const ReadOnlyScope read_only(schema, *stack);
    const ffi::Any returned = call.Run(function_, schema.name());

    const auto& formals = schema.returns();
    if (formals.size() == 1) {
      stack->push_back(Result(schema, returned, *formals[0].type()));
    } else if (!formals.empty()) {
      const auto items = returned.as<ffi::Array<ffi::Any>>();
      Expect(items && items->size() == formals.size(), schema, returned);
      for (size_t i = 0; i < formals.size(); ++i) {
        stack->push_back(Result(schema, (*items)[i], *formals[i].type()));
      }
    }
    CheckResultsAreNew(schema, torch::jit::last(*stack, stack->size() - first));
    stack->erase(stack->begin() + first, stack->begin() + first + meanings_.size());
  }

 private:
  static ffi::Any Argument(FfiCall& call, const c10::IValue& value, bool is_dtype) {
    if (value.isTensor()) return call.Share(value.toTensor());
    if (value.isNone()) return nullptr;
    if (value.isBool()) return value.toBool();
    if (value.isDouble()) return value.toDouble();
    if (value.isInt() && !is_dtype) return value.toInt();
    if (value.isString()) return ffi::String(value.toStringRef());
    if (value.isDevice()) return call.Share(value.toDevice());
    if (value.isList()) {
      ffi::Array<ffi::Any> items;
      for (const c10::IValue& item : value.toListRef()) {
        items.push_back(Argument(call, item, is_dtype));
      }
      return items;
    }
    if (const auto dtype = value.isInt() ? ToDlType(value.toScalarType()) : std::nullopt) {
      return *dtype;
    }
    TVM_FFI_THROW(TypeError) << "expected a tensor, number, string, device, common dtype or list, "
                             << "but got " << value << ". Pass it as one of those.";
    __builtin_unreachable();
  }

  static void Expect(bool holds, const c10::FunctionSchema& schema, ffi::AnyView got) {
    TORCH_CHECK(holds, schema.name(), ": expected the results of ", schema, ", but got ",
                got.GetTypeKey(), ". Correct the C++ function, or the annotations of its stub.");
  }

  static c10::IValue Result(const c10::FunctionSchema& schema, ffi::AnyView value,
                            const c10::Type& type) {
    using TypeKind = c10::TypeKind;
    const int32_t found = value.type_index();
    switch (type.kind()) {
      case TypeKind::TensorType:
        Expect(found == kTVMFFITensor, schema, value);
        return FromFfi(value);
      case TypeKind::OptionalType:
        return found == kTVMFFINone ? c10::IValue() : Result(schema, value, *type.containedType(0));
      case TypeKind::ListType: {
        Expect(found == kTVMFFIArray, schema, value);
        c10::impl::GenericList list(type.containedType(0));
        for (const ffi::Any& item : value.cast<ffi::Array<ffi::Any>>()) {
          list.push_back(Result(schema, item, *type.containedType(0)));
        }
        return list;
      }
      case TypeKind::FloatType:
        Expect(found == kTVMFFIFloat || found == kTVMFFIInt, schema, value);
        return value.cast<double>();
      default: {
        Expect(found == kTVMFFIBool || found == kTVMFFIInt || found == kTVMFFIFloat, schema, value);
        const c10::IValue number = ToIValue(value);
        Expect(number.type()->isSubtypeOf(type), schema, value);
        return number;
      }
    }
  }

  // Throws if a result aliases an argument or another result, unless the schema says that it may.
  // This compares addresses, because DLPack hides from torch that two tensors share a storage.
  void CheckResultsAreNew(const c10::FunctionSchema& schema,
                          c10::ArrayRef<c10::IValue> arguments_then_results) const {
    c10::SmallVector<const c10::StorageImpl*, 8> seen;
    for (size_t i = 0; i < arguments_then_results.size(); ++i) {
      const bool must_be_new =
          i >= meanings_.size() && schema.returns()[i - meanings_.size()].alias_info() == nullptr;
      ForEachTensor(arguments_then_results[i], [&](const at::Tensor& tensor) {
        const c10::StorageImpl* storage = StorageOf(tensor);
        const auto overlaps = [&](const c10::StorageImpl* other) {
          return other == storage || Holds(*other, storage->data()) ||
                 Holds(*storage, other->data());
        };
        TORCH_CHECK(!must_be_new || std::ranges::none_of(seen, overlaps), schema.name(),
                    ": expected new tensors as results, but result ", i - meanings_.size(),
                    " shares memory with an argument or another result. Return a copy of it.");
        seen.push_back(storage);
      });
    }
  }

  ffi::Function function_, ask_if_it_borrows_;
  std::atomic<bool> borrows_ = false;
  std::vector<IntMeaning> meanings_;
};

// Registers the kernel of op `name` for a dispatch key. `lazy` is what LoadOnFirstUse returns.
ffi::Function AttachFunction(std::string name, std::string key, ffi::Array<ffi::Function> lazy) {
  const auto op = FindOp(name);
  return Attach<FunctionKernel>(op, c10::parseDispatchKey(key), op, lazy);
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def("tff.torch.attach_function", AttachFunction);
}

}  // namespace tff
