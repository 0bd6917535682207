#include "bundle/bundled_kernel.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <sstream>

#include "bundle/targets.h"

namespace tff {
namespace {

// A path to `descriptor` that no earlier load has used. The dynamic linker identifies libraries by
// path, and descriptor numbers are reused, so a counter is encoded in redundant "./" and "/" parts.
std::string FreshPathOf(int descriptor) {
  static std::atomic<uint64_t> loads = 0;
  std::string path = "/proc/self/fd/";
  for (uint64_t bits = ++loads; bits != 0; bits >>= 1) path += bits & 1 ? "./" : "/";
  return path + std::to_string(descriptor);
}

// Loads a CPU kernel's library from memory, and returns its entry point. It is never unloaded.
void* LoadCpuEntry(std::string_view image, const std::string& kernel) {
  const int descriptor = memfd_create("tff-kernel", MFD_CLOEXEC);
  ssize_t written = descriptor < 0 ? -1 : 0;
  for (; written >= 0 && !image.empty(); image.remove_prefix(std::max<ssize_t>(written, 0))) {
    written = write(descriptor, image.data(), image.size());
  }
  std::string cause = std::strerror(errno);
  void *library = nullptr, *entry = nullptr;
  if (written >= 0) {
    library = dlopen(FreshPathOf(descriptor).c_str(), RTLD_NOW);
    if (library != nullptr) entry = dlsym(library, "run_program");
    if (const char* error = entry == nullptr ? dlerror() : nullptr) cause = error;
  }
  // On success the descriptor stays open. A backtrace reads each library by its path, and would
  // crash on any other file that had taken the descriptor's number.
  if (entry != nullptr) return entry;
  if (library != nullptr) dlclose(library);
  if (descriptor >= 0) close(descriptor);
  TVM_FFI_THROW(RuntimeError) << "cannot load kernel " << kernel << ": " << cause;
  TVM_FFI_UNREACHABLE();
}

}  // namespace

BundledKernel::BundledKernel(const Record& kernel, std::shared_ptr<const BundleFile> file)
    : file_(std::move(file)),
      name_(Field<std::string>(kernel, "name")),
      is_for_gpu_(IsGpuTarget(Field<std::string>(kernel, "target"))),
      names_(ListField<std::string>(kernel, "arguments")) {
  for (const Record& variant : ListField<Record>(kernel, "variants")) {
    Entry& entry = *entries_.emplace_back(std::make_unique<Entry>());
    entry.record = variant;
    for (const Record& assumed : ListField<Record>(variant, "assumes")) {
      const auto test =
          EnumField<Assumption::Test>(assumed, "test",
                                      {{"equals", Assumption::kEquals},
                                       {"equals float", Assumption::kEqualsFloat},
                                       {"32 bits", Assumption::kIs32Bits},
                                       {"64 bits", Assumption::kNeeds64Bits},
                                       {"one", Assumption::kIsOne},
                                       {"multiple of 16", Assumption::kMultipleOf16}});
      const int64_t index =
          CheckIndex("argument", Field<int64_t>(assumed, "argument"), names_.size());
      const int64_t value = test <= Assumption::kEqualsFloat ? Field<int64_t>(assumed, "value") : 0;
      entry.assumptions.push_back({test, static_cast<int>(index), value});
    }
    // Test the constexprs first, because they tell most variants apart.
    std::ranges::stable_sort(entry.assumptions, {}, &Assumption::test);
  }
}

const Variant& BundledKernel::Resolve(DLDevice device, std::span<const KernelArgument> arguments) {
  const auto bits_of = [&](int index) { return arguments[index].bits; };
  const Entry* entry = Find(bits_of);
  if (entry == nullptr) TVM_FFI_THROW(RuntimeError) << MissReason(bits_of);
  const int64_t key[] = {device.device_id};
  if (const Variant* loaded = entry->by_device.Find(key)) return *loaded;
  Record record = CopyOf(entry->record);
  const std::string_view image = file_->Code(record);
  if (is_for_gpu_) {
    // Variant would use this field as an address, which no file may supply.
    record.erase("function");
    record.Set("cubin", ffi::Bytes(image.data(), image.size()));
  } else {
    record.Set("cpu_entry", reinterpret_cast<int64_t>(LoadCpuEntry(image, name_)));
  }
  return entry->by_device.Insert(key, Variant(record, device));
}

std::string BundledKernel::MissReason(const std::function<int64_t(int)>& bits_of) const {
  std::vector<const Assumption*> fewest;
  for (const auto& entry : entries_) {
    std::vector<const Assumption*> broken;
    for (const Assumption& one : entry->assumptions) {
      if (!one.Holds(bits_of(one.argument))) broken.push_back(&one);
    }
    if (fewest.empty() || broken.size() < fewest.size()) fewest = broken;
  }
  std::ostringstream text;
  text << "expected constexprs that kernel " << name_ << " was compiled for, but it lacks ";
  for (const Assumption* one : fewest) {
    const int64_t bits = bits_of(one->argument);
    text << (one == fewest.front() ? "" : ", ") << names_[one->argument] << "=";
    one->test == Assumption::kEqualsFloat ? text << std::bit_cast<double>(bits) : text << bits;
    if (one->test == Assumption::kIs32Bits) text << " as a 64-bit integer";
    if (one->test == Assumption::kNeeds64Bits) text << " as a 32-bit integer";
  }
  return text.str();
}

}  // namespace tff
