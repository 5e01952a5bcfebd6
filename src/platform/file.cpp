#include "platform/descriptors.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/fail.h"
#include "platform/process.h"
#include "platform/random_access_file.h"

// Null unless AddressSanitizer is linked in.
extern "C" [[gnu::weak]] void __asan_poison_memory_region(const volatile void*, size_t);    // NOLINT(*-identifier*)
extern "C" [[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, size_t);  // NOLINT(*-identifier*)

namespace lmsmith {
namespace {

// A mapping can be read to the end of its last page, which would hide a parser's overrun from the sanitizer.
void guard_rest_of_page(std::string_view mapped, bool guarded) {
  const auto mark = guarded ? __asan_poison_memory_region : __asan_unpoison_memory_region;
  if (mark != nullptr && !mapped.empty()) mark(mapped.end(), -mapped.size() % sysconf(_SC_PAGESIZE));
}

std::string reason(int code) { return std::generic_category().message(code); }

struct stat status_of(int descriptor) {
  struct stat status {};
  fstat(descriptor, &status);
  return status;
}

}  // namespace

void allow_many_open_files() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur == limit.rlim_max) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void fail_writing(const fs::path& path, int code) {
  const bool full = code == ENOSPC || code == EDQUOT || code == EFBIG;
  fail("cannot write {}: {}; {}", path.string(), reason(code),
       full ? "free some space, raise the limit or write to another disk" : "choose a place that you may write to");
}

void write_all(int descriptor, const fs::path& path, int64_t offset, const void* data, int64_t size) {
  for (int64_t done = 0; done < size;) {
    const ssize_t written = pwrite(descriptor, static_cast<const char*>(data) + done, size - done, offset + done);
    if (written < 0 && errno != EINTR) fail_writing(path, errno);
    done += std::max<ssize_t>(written, 0);
  }
}

MappedFile::MappedFile(fs::path path) : path_(std::move(path)) {
  const int descriptor = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // a pipe must not block the open
  if (descriptor < 0) refuse("cannot read {}: {}; check the path", path_.string(), reason(errno));
  struct stat status {};
  const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  void* data =
      regular && status.st_size > 0 ? mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0) : nullptr;
  const int code = errno;
  ::close(descriptor);
  if (!regular)
    refuse("{} is {}; give the path of a file", path_.string(),
           S_ISDIR(status.st_mode) ? "a folder" : "not a regular file");
  if (data == MAP_FAILED) fail("cannot map {}: {}", path_.string(), reason(code));
  bytes_ = {static_cast<const char*>(data), static_cast<size_t>(status.st_size)};
  guard_rest_of_page(bytes_, true);
}

MappedFile::MappedFile(MappedFile&& other) noexcept
    : path_(std::move(other.path_)), bytes_(std::exchange(other.bytes_, {})) {}

MappedFile& MappedFile::operator=(MappedFile&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

MappedFile::~MappedFile() {
  guard_rest_of_page(bytes_, false);
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

AtomicFile::AtomicFile(fs::path path, fs::perms allowed)
    : path_(std::move(path)),
      temporary_(path_.parent_path() / fmt::format(".{}.{}.partial", path_.filename().string(), getpid())),
      descriptor_(
          ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666 & static_cast<mode_t>(allowed))) {
  if (descriptor_ < 0) fail_writing(path_, errno);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  ::unlink(temporary_.c_str());
}

void AtomicFile::write_at(int64_t offset, const void* data, int64_t size) {
  write_all(descriptor_, path_, offset, data, size);
  size_ = std::max(size_, offset + size);
}

void AtomicFile::commit() {
  if (fsync(descriptor_) != 0 || ::close(std::exchange(descriptor_, -1)) != 0) fail_writing(path_, errno);
  rename_durably(temporary_, path_);
}

RandomAccessFile::RandomAccessFile(fs::path path, Mode mode) : path_(std::move(path)) {
  const int flags = O_CLOEXEC | (mode == Mode::read ? O_RDONLY : O_RDWR | O_CREAT);
  descriptor_ = path_ == "-" ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : ::open(path_.c_str(), flags, 0666);
  if (descriptor_ < 0 && mode == Mode::update) fail_writing(path_, errno);
  if (descriptor_ < 0) refuse("cannot read {}: {}; check the path", path_.string(), reason(errno));
  if (descriptor_ > 32) allow_many_open_files();
}

RandomAccessFile::~RandomAccessFile() { ::close(descriptor_); }

int64_t RandomAccessFile::size() const { return status_of(descriptor_).st_size; }

std::string RandomAccessFile::stamp() const {
  const struct stat s = status_of(descriptor_);
  return fmt::format("{} {} {}.{} {}.{}", s.st_ino, s.st_size, s.st_mtim.tv_sec, s.st_mtim.tv_nsec, s.st_ctim.tv_sec,
                     s.st_ctim.tv_nsec);
}

void RandomAccessFile::read_at(int64_t offset, void* data, int64_t size) const {
  for (int64_t done = 0; done < size;) {
    const ssize_t got = pread(descriptor_, static_cast<char*>(data) + done, size - done, offset + done);
    if (got == 0) refuse("{} ends before byte {}: it was cut while in use; restore it", path_.string(), offset + size);
    if (got < 0 && errno != EINTR) fail("cannot read {}: {}; check the disk", path_.string(), reason(errno));
    done += std::max<ssize_t>(got, 0);
  }
}

int64_t RandomAccessFile::read_next(void* data, int64_t size) {
  for (;;) {
    pollfd waiting{.fd = descriptor_, .events = POLLIN};
    const bool ready = poll(&waiting, 1, 100) > 0;
    if (os::StopSignals::request() != os::StopRequest::none) throw os::Stopped(os::StopSignals::request());
    if (!ready) continue;
    const ssize_t got = ::read(descriptor_, data, size);
    if (got >= 0) return got;
    if (errno != EINTR) refuse("cannot read {}: {}; give a readable file", path_.string(), reason(errno));
  }
}

void RandomAccessFile::prefetch(int64_t offset, int64_t size) const {
  posix_fadvise(descriptor_, offset, size, POSIX_FADV_WILLNEED);
}

void RandomAccessFile::write_at(int64_t offset, const void* data, int64_t size) {
  write_all(descriptor_, path_, offset, data, size);
}

void RandomAccessFile::resize(int64_t size) {
  if (ftruncate(descriptor_, size) != 0) fail_writing(path_, errno);
}

void RandomAccessFile::sync() {
  if (fsync(descriptor_) != 0) fail_writing(path_, errno);
}

bool RandomAccessFile::lock(bool wait) {
  while (flock(descriptor_, LOCK_EX | (wait ? 0 : LOCK_NB)) != 0) {
    if (errno != EINTR) return errno != EWOULDBLOCK;  // a file system without locks is no reason to stop
  }
  return true;
}

std::string read_file(const fs::path& path) { return std::string(MappedFile(path).bytes()); }

void write_file(const fs::path& path, std::string_view contents) {
  AtomicFile file(path);
  file.write(contents);
  file.commit();
}

void make_folder(const fs::path& path) {
  std::error_code status;
  fs::create_directories(path, status);
  if (status) fail_writing(path, status.value());
}

fs::path nearest_existing(const fs::path& path) {
  fs::path nearest = fs::absolute(path);
  for (std::error_code unreadable; !fs::exists(nearest, unreadable) && nearest.has_relative_path();)
    nearest = nearest.parent_path();
  return nearest;
}

// Some network file systems cannot, which is no reason to stop.
void sync_folder(const fs::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  ::close(descriptor);
}

void rename_durably(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) fail_writing(to, errno);
  sync_folder(fs::absolute(to).parent_path());
}

}  // namespace lmsmith
