// Loads mutated copies of a bundle, and calls what loads. Build it with the runtime's sources and
// AddressSanitizer, and run it on the stand-in driver, whose launches touch no memory.
//
//   fuzz_bundle BUNDLE SCRATCH_FILE SEED COUNT
#include <tff/bundle.h>
#include <tvm/ffi/function.h>

#include <array>
#include <cstring>
#include <fstream>
#include <iostream>
#include <random>
#include <sstream>

namespace fuzz {

namespace ffi = tvm::ffi;

constexpr size_t kHeaderBytes = 32;

uint32_t Checksum(std::string_view bytes) {
  static const auto table = [] {
    std::array<uint32_t, 256> entries;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0xedb88320;
      entries[byte] = crc;
    }
    return entries;
  }();
  const uint32_t* const entries = table.data();
  uint32_t crc = ~0u;
  for (unsigned char byte : bytes) crc = crc >> 8 ^ entries[(crc ^ byte) & 0xff];
  return ~crc;
}

class Mutator {
 public:
  Mutator(const std::string& file, uint64_t seed) : random_(seed), header_(file, 0, kHeaderBytes) {
    uint64_t length;
    std::memcpy(&length, &file[16], 8);
    manifest_ = file.substr(kHeaderBytes, length);
    code_ = file.substr(kHeaderBytes + length);
  }

  std::string Next() {
    std::string manifest = manifest_, code = code_;
    const size_t kind = Below(20);
    for (size_t times = 1 + Below(2); times > 0; --times) {
      if (kind < 12) ChangeNumber(manifest);
      if (kind >= 12 && kind < 15) ChangeWord(manifest);
      if (kind == 15 || kind == 16) DropOrRepeatItem(manifest);
      if (kind == 17) manifest[Below(manifest.size())] = static_cast<char>(random_());
      if (kind == 18)
        code[code.find("\177ELF", Below(code.size() / 2)) + Below(64)] ^= 1 << Below(8);
    }
    const uint64_t lengths[] = {manifest.size(), code.size()};
    std::string file = header_ + manifest + code;
    const uint32_t checksum = Checksum(std::string_view(file).substr(kHeaderBytes));
    std::memcpy(&file[12], &checksum, 4);
    std::memcpy(&file[16], lengths, 16);
    if (kind == 19 && Below(2)) file[Below(kHeaderBytes)] ^= 1 << Below(8);
    if (kind == 19 && Below(2)) file.resize(Below(Below(2) ? 64 : file.size()));
    return file;
  }

 private:
  size_t Below(size_t count) { return random_() % count; }

  void ChangeNumber(std::string& text) {
    const size_t start = text.find_first_of("0123456789", Below(text.size()));
    if (start == text.npos) return;
    const int64_t values[] = {-1,        0,         1,         static_cast<int64_t>(Below(60)),
                              1 << 20,   INT32_MAX, INT32_MIN, int64_t{1} << 32,
                              INT64_MAX, INT64_MIN};
    text.replace(start, text.find_first_not_of("0123456789", start) - start,
                 std::to_string(values[Below(2) ? 3 : Below(std::size(values))]));
  }

  // To another of the manifest's own.
  void ChangeWord(std::string& text) {
    const auto pick = [&] {
      const size_t start = text.find(":\"", Below(text.size() * 9 / 10)) + 2;
      return std::pair(start, text.find('"', start) - start);
    };
    const auto [from, from_length] = pick();
    const auto [to, to_length] = pick();
    text.replace(to, to_length, text.substr(from, from_length));
  }

  void DropOrRepeatItem(std::string& text) {
    const size_t start = text.find(',', Below(text.size()));
    if (start == text.npos) return;
    size_t end = start + 1;
    for (int depth = 0; end < text.size(); ++end) {
      if (depth == 0 && std::strchr(",]}", text[end])) break;
      depth += (text[end] == '[' || text[end] == '{') - (text[end] == ']' || text[end] == '}');
    }
    const std::string item = text.substr(start, end - start);
    text.replace(start, item.size(), Below(2) ? "" : item + item);
  }

  std::mt19937_64 random_;
  std::string header_, manifest_, code_;
};

// Gives how many calls went through.
int CallAll(ffi::Module ops) {
  int64_t shape[] = {4, 16}, rows[] = {4};
  const auto at = [](uintptr_t address, int rank, int64_t* sizes) {
    return DLTensor{
        reinterpret_cast<void*>(address), {kDLCUDA, 0}, rank, {kDLFloat, 32, 1}, sizes, nullptr, 0};
  };
  DLTensor x = at(0x1000, 2, shape), out = at(0x2004, 2, shape), sums = at(0x3000, 1, rows);
  int served = 0;
  const auto call = [&](const char* name, auto... arguments) {
    try {
      if (const auto op = ops->GetFunction(name)) op.value()(arguments...), ++served;
    } catch (const std::exception&) {
    }
  };
  call("tuned", &x);
  call("tuned", &x, &out);
  call("chain", &x, 2.0);
  call("chain", &x, 2.0, &sums, &out);
  return served;
}

}  // namespace fuzz

int main(int, char** argv) {
  std::ostringstream original;
  original << std::ifstream(argv[1], std::ios::binary).rdbuf();
  const std::vector<std::string> names{"fuzz::tuned", "fuzz::chain"};
  const int unchanged = fuzz::CallAll(tff::LoadBundle(argv[1], names));
  fuzz::Mutator mutator(original.str(), std::stoull(argv[3]));
  int refused = 0, loaded = 0, served = 0;
  for (int count = std::stoi(argv[4]); count > 0; --count) {
    std::ofstream(argv[2], std::ios::binary) << mutator.Next();
    try {
      served += fuzz::CallAll(tff::LoadBundle(argv[2], names));
      ++loaded;
    } catch (const tvm::ffi::Error&) {
      ++refused;
    }
  }
  std::cout << unchanged << " " << refused << " " << loaded << " " << served << "\n";
}
