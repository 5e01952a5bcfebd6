// What every test may want: a scratch folder and matchers for errors.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

#include "core/error.h"
#include "platform/file.h"

namespace lmsmith {

// An empty folder that is removed with all that it holds.
class TempFolder {
 public:
  TempFolder() {
    std::string pattern = fs::temp_directory_path() / "lmsmith-test-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw Error("cannot create " + pattern);
    path_ = pattern;
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

  fs::path write(const fs::path& name, std::string_view contents) const {
    make_folder((path_ / name).parent_path());
    write_file(path_ / name, contents);
    return path_ / name;
  }

 private:
  fs::path path_;
};

// EXPECT_THAT([&] { read(path); }, Refuses("line 3", "--text-field")): an InputError that says all of these.
template <class... Parts>
auto Refuses(const Parts&... parts) {
  return testing::ThrowsMessage<InputError>(testing::AllOf(testing::HasSubstr(std::string(parts))...));
}

}  // namespace lmsmith
