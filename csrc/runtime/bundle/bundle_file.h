#ifndef TFF_RUNTIME_BUNDLE_FILE_H_
#define TFF_RUNTIME_BUNDLE_FILE_H_

#include <string>
#include <string_view>

#include "record.h"

namespace tff {

// A bundle's bytes, with their lengths and checksum checked. docs/reference/bundle-format.md has
// the layout.
class BundleFile {
 public:
  explicit BundleFile(const std::string& path);

  std::string_view manifest_text() const { return manifest_; }
  Record ParseManifest() const;
  // The ELF image that a variant's "code" names.
  std::string_view Code(const Record& variant) const;

 private:
  std::string bytes_;
  std::string_view manifest_, code_;
};

}  // namespace tff

#endif  // TFF_RUNTIME_BUNDLE_FILE_H_
