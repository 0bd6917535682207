// Reads a bundle's file. docs/reference/bundle-format.md describes the layout.
#pragma once

#include <string>

#include "record.h"

namespace tff {

// The bytes of a bundle. The constructor reads the file, and checks its lengths and its checksum.
class BundleFile {
 public:
  explicit BundleFile(const std::string& path);

  std::string_view manifest_text() const { return manifest_; }
  Record ParseManifest() const;
  // The ELF image that the variant's "code" field points to. Throws if the image is malformed.
  std::string_view Code(const Record& variant) const;

 private:
  std::string bytes_;
  std::string_view manifest_, code_;
};

}  // namespace tff
