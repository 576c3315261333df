#ifndef TENON_BASE_FILE_H_
#define TENON_BASE_FILE_H_

#include <unistd.h>

#include <optional>
#include <string>
#include <string_view>

namespace tenon {

// Owns a file descriptor. Failures leave their cause in `errno`.
class File {
 public:
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (is_open()) close(descriptor_);
  }

  bool is_open() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }

  // The whole of a regular file, wherever its position is.
  std::optional<std::string> ReadAll() const;
  bool Write(std::string_view bytes) const;

 private:
  int descriptor_;
};

// The words for the current `errno`.
std::string SystemError();

}  // namespace tenon

#endif  // TENON_BASE_FILE_H_
