// Checks a bundle's header, checksum and ELF images. Bundle puts "cannot load the bundle <path>: "
// before each error message, so "it" in a message is the bundle.
#include "bundle/bundle_file.h"

#include <elf.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <tvm/ffi/extra/json.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace tff {
namespace {

// These constants and FileHeader must agree with torch_triton_ffi/bundle/file.py.
constexpr std::string_view kMagic = "\x89TFF\r\n\x1a\n";
constexpr uint32_t kNewestFormat = 1;
constexpr uint64_t kLargestManifest = uint64_t{64} << 20, kLargestFile = uint64_t{1} << 30;
constexpr int kDeepestManifest = 64;

struct FileHeader {
  char magic[8];
  uint32_t format;
  uint32_t checksum;  // of all that follows the header
  uint64_t manifest_bytes;
  uint64_t code_bytes;
};

// The same CRC-32 as zlib's, computed eight bytes at a time.
uint32_t Crc32(std::string_view bytes) {
  static constexpr auto kTables = [] {
    std::array<std::array<uint32_t, 256>, 8> tables{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (auto& table : tables) {
        for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
        table[byte] = crc;
      }
    }
    return tables;
  }();
  uint32_t crc = ~uint32_t{0};
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    uint64_t word;
    std::memcpy(&word, bytes.data(), 8);
    word ^= std::exchange(crc, 0);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) crc ^= kTables[7 - i][word >> 8 * i & 0xff];
  }
  for (char byte : bytes) crc = crc >> 8 ^ kTables[0][(crc ^ byte) & 0xff];
  return ~crc;
}

class OpenFile {
 public:
  // O_NONBLOCK keeps this from waiting for a writer if the path names a pipe.
  explicit OpenFile(const std::string& path)
      : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (descriptor_ < 0) Fail();
  }
  ~OpenFile() { close(descriptor_); }

  uint64_t Size() const {
    struct stat status;
    if (fstat(descriptor_, &status) != 0) Fail();
    if (!S_ISREG(status.st_mode)) TVM_FFI_THROW(ValueError) << "it is not a file. Name a bundle.";
    return status.st_size;
  }

  void Read(void* into, size_t count) const {
    for (size_t done = 0; done < count;) {
      const ssize_t got = read(descriptor_, static_cast<char*>(into) + done, count - done);
      if (got == 0) TVM_FFI_THROW(ValueError) << "it was truncated while it was read. Try again.";
      if (got < 0 && errno != EINTR) Fail();
      done += std::max<ssize_t>(got, 0);
    }
  }

 private:
  static void Fail() {
    const std::string cause = std::strerror(errno);
    TVM_FFI_THROW(ValueError) << "it cannot be read: " << cause << ".";
  }

  int descriptor_;
};

void CheckHeader(const FileHeader& header, uint64_t size) {
  const size_t known = std::min<uint64_t>(size, kMagic.size());
  if (std::string_view(header.magic, known) != kMagic.substr(0, known)) {
    TVM_FFI_THROW(ValueError) << "it is not a bundle. Name a file that tff.save wrote.";
  }
  if (size < sizeof(header)) {
    TVM_FFI_THROW(ValueError) << "it is truncated, to " << size << " bytes. Copy it again.";
  }
  if (header.format > kNewestFormat) {
    TVM_FFI_THROW(ValueError) << "it has format version " << header.format << ", which is newer "
                              << "than " << kNewestFormat << ". Upgrade torch_triton_ffi.";
  }
  if (size > kLargestFile || header.manifest_bytes > kLargestManifest ||
      header.code_bytes > kLargestFile) {
    TVM_FFI_THROW(ValueError) << "it is oversized: a bundle has at most " << kLargestFile
                              << " bytes, and " << kLargestManifest << " of them for its plans.";
  }
  const uint64_t stated = sizeof(header) + header.manifest_bytes + header.code_bytes;
  if (size != stated) {
    TVM_FFI_THROW(ValueError) << "it is " << (size < stated ? "truncated" : "oversized")
                              << ": it has " << size << " bytes, and its header says " << stated
                              << ". Copy it again.";
  }
}

// Protects the JSON parser. The parser is recursive, so the depth is limited. It also reads ahead,
// so the text must be what json.dumps writes: printable ASCII, with all strings and brackets
// closed.
void CheckNesting(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter < ' ' || letter > '~') TVM_FFI_THROW(ValueError) << "its manifest is not ASCII";
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      i += letter == '\\';
    } else if (letter == '[' || letter == '{') {
      CheckIndex("the depth of its manifest", depth++, kDeepestManifest);
    } else if (letter == ']' || letter == '}') {
      --depth;
    }
  }
  if (in_string || depth != 0) TVM_FFI_THROW(ValueError) << "its manifest ends too soon";
}

void CheckRange(uint64_t offset, uint64_t count, std::string_view within) {
  if (offset > within.size() || count > within.size() - offset) {
    TVM_FFI_THROW(ValueError) << "a kernel's code has a part that lies outside it";
  }
}

template <typename T>
T ReadAt(uint64_t offset, std::string_view image) {
  CheckRange(offset, sizeof(T), image);
  T value;
  std::memcpy(&value, image.data() + offset, sizeof(T));
  return value;
}

// Checks that the ELF tables point only inside the image. The CUDA driver is given no length to
// check them against, and the dynamic linker maps whatever they name.
void CheckElf(std::string_view image) {
  if (!image.starts_with(ELFMAG "\2")) TVM_FFI_THROW(ValueError) << "a kernel's code is not ELF";
  const auto elf = ReadAt<Elf64_Ehdr>(0, image);
  CheckRange(elf.e_phoff, uint64_t{elf.e_phnum} * elf.e_phentsize, image);
  CheckRange(elf.e_shoff, uint64_t{elf.e_shnum} * elf.e_shentsize, image);
  for (uint64_t i = 0; i < elf.e_phnum; ++i) {
    const auto segment = ReadAt<Elf64_Phdr>(elf.e_phoff + i * elf.e_phentsize, image);
    CheckRange(segment.p_offset, segment.p_filesz, image);
  }
  for (uint64_t i = 0; i < elf.e_shnum; ++i) {
    const auto section = ReadAt<Elf64_Shdr>(elf.e_shoff + i * elf.e_shentsize, image);
    // Some of NVIDIA's own section types take no room in the file.
    const bool is_in_file = section.sh_type != SHT_NOBITS && section.sh_type < SHT_LOPROC;
    if (is_in_file) CheckRange(section.sh_offset, section.sh_size, image);
  }
}

}  // namespace

BundleFile::BundleFile(const std::string& path) {
  const OpenFile file(path);
  const uint64_t size = file.Size();
  FileHeader header{};
  file.Read(&header, std::min<uint64_t>(size, sizeof(header)));
  CheckHeader(header, size);
  bytes_.resize(size - sizeof(header));
  file.Read(bytes_.data(), bytes_.size());
  if (header.format == 0 || Crc32(bytes_) != header.checksum) {
    TVM_FFI_THROW(ValueError) << "it has been altered: its checksum does not match. Copy it again.";
  }
  manifest_ = std::string_view(bytes_).substr(0, header.manifest_bytes);
  code_ = std::string_view(bytes_).substr(header.manifest_bytes);
}

Record BundleFile::ParseManifest() const {
  CheckNesting(manifest_);
  return ffi::json::Parse(ffi::String(manifest_.data(), manifest_.size())).cast<Record>();
}

std::string_view BundleFile::Code(const Record& variant) const {
  const auto place = ListField<int64_t>(variant, "code");
  CheckRange(place.at(0), place.at(1), code_);
  const std::string_view image = code_.substr(place[0], place[1]);
  CheckElf(image);
  return image;
}

}  // namespace tff
