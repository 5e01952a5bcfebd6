// What each system's side of platform/ must do alike.
#include <future>
#include <thread>

#include "platform/glob.h"
#include "platform/interruption.h"
#include "platform/per_thread.h"
#include "platform/process.h"
#include "platform/random_access_file.h"
#include "platform/socket.h"
#include "support/environment.h"
#include "support/testing.h"

namespace lmsmith {
namespace {

TEST(Platform, NamesAndVariablesMayBeAnyUnicode) {
  const TempFolder folder;
  const std::string name = "é 文件 😀.txt";
  folder.write(name, "text");
  EXPECT_EQ(fs::directory_iterator(folder.path())->path().filename().u16string(), u"é 文件 😀.txt");
  EXPECT_EQ(fs::path(name).string(), name);
  EXPECT_EQ(read_file(folder / name), "text");
  for (const std::string& value : {name, std::string()}) {
    const ScopedVariable variable("LMSMITH_TEST", value);
    EXPECT_EQ(os::environment("LMSMITH_TEST"), value);
  }
  EXPECT_EQ(os::environment("LMSMITH_TEST"), std::nullopt);
}

TEST(Platform, PatternsAreTheShells) {
  const TempFolder folder;
  for (const char* name : {"b[1]/a1.txt", "b[1]/a2.txt", "b[1]/B3.txt", "b[1]/é4.txt.gz", "b[1]/.a5.txt", "b[1]/d/c"})
    folder.write(name, "");
  const auto names = [&](const std::string& pattern) {
    std::string found;
    for (const fs::path& path : match_paths(folder / "b[1]" / pattern)) found += path.filename().string() + " ";
    return found;
  };
  for (const auto& [pattern, found] : {std::pair("*.txt", "B3.txt a1.txt a2.txt "),
                                       {"a?.*", "a1.txt a2.txt "},
                                       {"b*", ""},
                                       {".a*", ".a5.txt "},
                                       {"*[2-4].t*t*", "B3.txt a2.txt é4.txt.gz "},
                                       {"a[!1].txt", "a2.txt "},
                                       {"{a{1,7},B*}.txt", "B3.txt a1.txt "},
                                       {"*/c", "c "},
                                       {"**/c", "c "}})
    EXPECT_EQ(names(pattern), found) << pattern;
}

TEST(Platform, AFileReachesPastFourGibibytes) {
  const TempFolder folder;
  constexpr int64_t kFar = int64_t{5} << 30;
  RandomAccessFile file(folder / "sparse", RandomAccessFile::Mode::update);
  file.write_at(kFar, "end", 3);
  std::string read(3, ' ');
  file.read_at(kFar, read.data(), 3);
  EXPECT_EQ(read, "end");
  EXPECT_EQ(file.size(), kFar + 3);
  EXPECT_EQ(fs::file_size(file.path()), kFar + 3);
  EXPECT_EQ(MappedFile(file.path()).bytes().substr(kFar), "end");
}

TEST(Platform, ALockKeepsOthersOutButNotFromReading) {
  const TempFolder folder;
  const fs::path path = folder.write("file", "text");
  {
    RandomAccessFile holder(path, RandomAccessFile::Mode::update);
    ASSERT_TRUE(holder.lock(false));
    EXPECT_FALSE(RandomAccessFile(path, RandomAccessFile::Mode::update).lock(false));
    char first = 0;
    RandomAccessFile(path).read_at(0, &first, 1);
    EXPECT_EQ(first, 't');

    const os::FolderLock lock(folder.path());
    EXPECT_FALSE(lock.held_by_another());
    EXPECT_TRUE(os::FolderLock(folder / ".").held_by_another());
  }
  EXPECT_TRUE(RandomAccessFile(path, RandomAccessFile::Mode::update).lock(false));
  EXPECT_FALSE(os::FolderLock(folder.path()).held_by_another());
}

TEST(Platform, ReplacingAFileOutlastsABriefReader) {
  const TempFolder folder;
  const fs::path path = folder.write("file", "old");
  auto reader = std::make_unique<RandomAccessFile>(path);
  auto writing = std::async(std::launch::async, [&] { write_file(path, "new"); });
  writing.wait_for(std::chrono::milliseconds(100));
  reader.reset();
  writing.get();
  EXPECT_EQ(read_file(path), "new");
}

TEST(Platform, APortHasOneListenerAndAConnectionEndsVisibly) {
  const os::Socket listener = os::Socket::listen({os::kLoopback});
  const os::Address address{os::kLoopback, listener.port()};
  EXPECT_THROW(os::Socket::listen(address), Error);
  EXPECT_FALSE(listener.accept());

  os::Socket caller = os::Socket::connect(address, 60);
  os::Socket::wait_for_any(std::array{&listener}, 60);
  const os::Socket answered = listener.accept();
  std::string heard;
  EXPECT_TRUE(answered.receive_now(heard));
  EXPECT_TRUE(caller.send_now("word"));
  caller = {};
  do os::Socket::wait_for_any(std::array{&answered}, 60);
  while (answered.receive_now(heard));
  EXPECT_EQ(heard, "word");
}

TEST(Platform, AThreadsObjectIsWholeWhenItIsDestroyed) {
  struct Witness {
    std::array<int64_t, 8> values{1, 2, 3, 4, 5, 6, 7, 8};
    std::shared_ptr<int> held;
  };
  const auto held = std::make_shared<int>();
  for (int time = 0; time < 3; ++time) std::thread([&] { os::per_thread<Witness>().held = held; }).join();
  EXPECT_EQ(held.use_count(), 1);
}

// The threads reuse one another's memory, which shows a check that is destroyed after it has been freed.
TEST(Platform, AnInterruptionCheckIsItsThreadsOwnAndEndsWithIt) {
  const auto calls = std::make_shared<std::atomic<int>>();
  const auto work = [&] {
    interruption_point();
    interruption_check() = [calls] { ++*calls; };
    interruption_point();
    for (size_t size = 16; size < 96; ++size) const std::vector<std::string> churn(4, std::string(size, '\1'));
  };
  for (int round = 0; round < 500; ++round) {
    std::array threads{std::thread(work), std::thread(work), std::thread(work), std::thread(work)};
    for (std::thread& thread : threads) thread.join();
  }
  EXPECT_EQ(*calls, 2000);
  EXPECT_EQ(calls.use_count(), 1);
}

}  // namespace
}  // namespace lmsmith
