#include "plan/program.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <numeric>

namespace tff {

// clang-format off
enum class Program::Op : uint8_t {
  kConst, kVariable, kDataPtr, kSharesStorage, kRequire, kSelect,
  kAdd, kSub, kMul, kFloorDiv, kMod, kPow, kMin, kMax, kAnd, kOr, kXor, kNextPowerOf2, kBitLength,
  kGcd,
  kEq, kNe, kLt, kLe, kNot,
  kToFloat, kFloor, kCeil, kTrunc, kRound,
  kFAdd, kFSub, kFMul, kFDiv, kFPow, kFNeg, kFAbs, kFEq, kFLt, kFLe,
  kSqrt, kExp, kExpm1, kLog, kLog2, kLog10, kLog1p, kSin, kCos, kTan, kTanh,
};
// clang-format on

namespace {

double AsFloat(int64_t bits) { return std::bit_cast<double>(bits); }

bool Give(int64_t value, int64_t& result) {
  result = value;
  return true;
}

bool GiveFloat(double value, int64_t& result) {
  return Give(std::bit_cast<int64_t>(value), result);
}

// Where the C library gives an infinity or a NaN, Python's `math` mostly raises.
bool GiveFinite(double value, int64_t& result) {
  return std::isfinite(value) && GiveFloat(value, result);
}

bool GiveWhole(double whole, int64_t& result) {
  return whole >= -0x1p63 && whole < 0x1p63 && Give(static_cast<int64_t>(whole), result);
}

uint64_t Magnitude(int64_t value) { return value < 0 ? -static_cast<uint64_t>(value) : value; }

bool Divisible(int64_t a, int64_t b) { return b != 0 && !(a == INT64_MIN && b == -1); }

// C++ rounds quotients toward zero and Python toward minus infinity.
bool RoundedUp(int64_t a, int64_t b) { return (a < 0) != (b < 0) && a % b != 0; }

bool Power(int64_t base, int64_t exponent, int64_t& result) {
  if (exponent < 0 || exponent > 63) return false;
  for (result = 1; exponent > 0; --exponent) {
    if (__builtin_mul_overflow(result, base, &result)) return false;
  }
  return true;
}

// As triton.next_power_of_2, which gives 0 for anything below 1.
bool NextPowerOf2(int64_t n, int64_t& result) {
  if (n > (int64_t{1} << 62)) return false;
  return Give(n < 1 ? 0 : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(n))), result);
}

bool SharesStorage(std::span<const int64_t> storages, size_t position) {
  return storages[position] != 0 && std::ranges::count(storages, storages[position]) > 1;
}

}  // namespace

Program::Program(const Record& plan) : input_count_(Field<int64_t>(plan, "input_count")) {
  for (const Record& record : ListField<Record>(plan, "instructions")) {
    // clang-format off
    const Op op = EnumField<Op>(record, "op", {
        {"const", Op::kConst}, {"variable", Op::kVariable}, {"data_ptr", Op::kDataPtr},
        {"shares_storage", Op::kSharesStorage}, {"require", Op::kRequire}, {"select", Op::kSelect},
        {"add", Op::kAdd}, {"sub", Op::kSub}, {"mul", Op::kMul}, {"floordiv", Op::kFloorDiv},
        {"mod", Op::kMod}, {"pow", Op::kPow}, {"min", Op::kMin}, {"max", Op::kMax},
        {"and", Op::kAnd}, {"or", Op::kOr}, {"xor", Op::kXor},
        {"next_power_of_2", Op::kNextPowerOf2}, {"bit_length", Op::kBitLength}, {"gcd", Op::kGcd},
        {"eq", Op::kEq}, {"ne", Op::kNe}, {"lt", Op::kLt}, {"le", Op::kLe}, {"not", Op::kNot},
        {"float", Op::kToFloat}, {"floor", Op::kFloor}, {"ceil", Op::kCeil}, {"trunc", Op::kTrunc},
        {"round", Op::kRound},
        {"fadd", Op::kFAdd}, {"fsub", Op::kFSub}, {"fmul", Op::kFMul}, {"fdiv", Op::kFDiv},
        {"fpow", Op::kFPow}, {"fneg", Op::kFNeg}, {"fabs", Op::kFAbs},
        {"feq", Op::kFEq}, {"flt", Op::kFLt}, {"fle", Op::kFLe},
        {"sqrt", Op::kSqrt}, {"exp", Op::kExp}, {"expm1", Op::kExpm1}, {"log", Op::kLog},
        {"log2", Op::kLog2}, {"log10", Op::kLog10}, {"log1p", Op::kLog1p},
        {"sin", Op::kSin}, {"cos", Op::kCos}, {"tan", Op::kTan}, {"tanh", Op::kTanh}});
    // clang-format on
    std::vector<int64_t> operands = ListField<int64_t>(record, "operands");
    if (op == Op::kVariable) {
      // The address comes as a pointer, which the JSON of a bundle cannot hold.
      operands = {reinterpret_cast<int64_t>(Field<void*>(record, "address"))};
      if (operands[0] == 0) TVM_FFI_THROW(ValueError) << "'address' is null";
    } else if (op != Op::kConst && op != Op::kDataPtr && op != Op::kSharesStorage) {
      for (int64_t operand : operands) CheckIndex("operand", operand, register_count());
    }
    operands.resize(3, op == Op::kConst ? 0 : operands.at(0));
    instructions_.push_back({op, operands[0], operands[1], operands[2]});
  }
}

[[gnu::always_inline]] inline bool Program::Execute(const Instruction& instruction,
                                                    const Registers& call, int64_t& result) {
  const int64_t* registers = call.span().data();
  if (instruction.op == Op::kConst) return Give(instruction.a, result);
  if (instruction.op == Op::kVariable) [[unlikely]] {
    const auto* variable = reinterpret_cast<const std::atomic<int64_t>*>(instruction.a);
    return Give(variable->load(std::memory_order_relaxed), result);
  }
  if (instruction.op == Op::kDataPtr) [[unlikely]] {
    const auto position = static_cast<size_t>(instruction.a);
    return position < call.addresses.size() && Give(call.addresses.span()[position], result);
  }
  if (instruction.op == Op::kSharesStorage) [[unlikely]] {
    const auto position = static_cast<size_t>(instruction.a);
    return position < call.storages.size() &&
           Give(SharesStorage(call.storages.span(), position), result);
  }
  const int64_t a = registers[instruction.a];
  const int64_t b = registers[instruction.b];
  const double x = AsFloat(a);
  const double y = AsFloat(b);
  // clang-format off
  switch (instruction.op) {
    case Op::kConst: case Op::kVariable: case Op::kDataPtr: case Op::kSharesStorage: break;
    case Op::kRequire: return (result = a) != 0;
    case Op::kSelect: return Give(a != 0 ? b : registers[instruction.c], result);
    case Op::kAdd: return !__builtin_add_overflow(a, b, &result);
    case Op::kSub: return !__builtin_sub_overflow(a, b, &result);
    case Op::kMul: return !__builtin_mul_overflow(a, b, &result);
    case Op::kFloorDiv: return Divisible(a, b) && Give(a / b - RoundedUp(a, b), result);
    case Op::kMod: return Divisible(a, b) && Give(a % b + (RoundedUp(a, b) ? b : 0), result);
    case Op::kPow: return Power(a, b, result);
    case Op::kMin: return Give(std::min(a, b), result);
    case Op::kMax: return Give(std::max(a, b), result);
    case Op::kAnd: return Give(a & b, result);
    case Op::kOr: return Give(a | b, result);
    case Op::kXor: return Give(a ^ b, result);
    case Op::kNextPowerOf2: return NextPowerOf2(a, result);
    case Op::kBitLength: return Give(std::bit_width(Magnitude(a)), result);
    case Op::kGcd: return Give(std::gcd(Magnitude(a), Magnitude(b)), result) && result >= 0;
    case Op::kEq: return Give(a == b, result);
    case Op::kNe: return Give(a != b, result);
    case Op::kLt: return Give(a < b, result);
    case Op::kLe: return Give(a <= b, result);
    case Op::kNot: return Give(a == 0, result);
    // Python divides and compares larger integers exactly, without converting them first.
    case Op::kToFloat: return a >= -(int64_t{1} << 53) && a <= (int64_t{1} << 53) &&
                              GiveFloat(static_cast<double>(a), result);
    case Op::kFloor: return GiveWhole(std::floor(x), result);
    case Op::kCeil: return GiveWhole(std::ceil(x), result);
    case Op::kTrunc: return GiveWhole(std::trunc(x), result);
    case Op::kRound: return GiveWhole(std::nearbyint(x), result);
    case Op::kFAdd: return GiveFloat(x + y, result);
    case Op::kFSub: return GiveFloat(x - y, result);
    case Op::kFMul: return GiveFloat(x * y, result);
    case Op::kFDiv: return y != 0 && GiveFloat(x / y, result);
    case Op::kFPow: return GiveFinite(std::pow(x, y), result);
    case Op::kFNeg: return GiveFloat(-x, result);
    case Op::kFAbs: return GiveFloat(std::fabs(x), result);
    case Op::kFEq: return Give(x == y, result);
    case Op::kFLt: return Give(x < y, result);
    case Op::kFLe: return Give(x <= y, result);
    case Op::kSqrt: return GiveFinite(std::sqrt(x), result);
    case Op::kExp: return GiveFinite(std::exp(x), result);
    case Op::kExpm1: return GiveFinite(std::expm1(x), result);
    case Op::kLog: return GiveFinite(std::log(x), result);
    case Op::kLog2: return GiveFinite(std::log2(x), result);
    case Op::kLog10: return GiveFinite(std::log10(x), result);
    case Op::kLog1p: return GiveFinite(std::log1p(x), result);
    case Op::kSin: return GiveFinite(std::sin(x), result);
    case Op::kCos: return GiveFinite(std::cos(x), result);
    case Op::kTan: return GiveFinite(std::tan(x), result);
    case Op::kTanh: return GiveFinite(std::tanh(x), result);
  }
  // clang-format on
  return false;
}

size_t Program::RunUntilFailure(Registers& registers) const {
  registers.resize(register_count());
  int64_t* result = registers.data() + input_count_;
  for (const Instruction& instruction : instructions_) {
    if (!Execute(instruction, registers, *result)) break;
    ++result;
  }
  return result - registers.data();
}

}  // namespace tff
