// The cache has a folder for each repository: blobs/<etag> holds the bytes, snapshots/<commit>/<file> links to them,
// refs/<revision> names the commit, and .no_exist/<commit>/<file> marks a file that the repository lacks.
#include "hub/hub.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>

#include "core/fail.h"
#include "core/text.h"
#include "core/units.h"
#include "hub/http.h"
#include "io/log.h"
#include "platform/os.h"
#include "platform/random_access_file.h"

namespace lmsmith::hub {
namespace {

constexpr int kAttempts = 3;  // in a row that bring no new byte

std::string setting(const char* name, const std::string& fallback = {}) {
  const std::string value = os::environment(name).value_or("");
  return value.empty() ? fallback : value;
}

fs::path home() {
  return setting("HF_HOME", setting("XDG_CACHE_HOME", setting("HOME", ".") + "/.cache") + "/huggingface");
}

bool offline() {
  const std::string value = lower_case(setting("HF_HUB_OFFLINE"));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

bool present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

std::string first_line_of(const fs::path& file) { return present(file) ? std::string(trimmed(read_file(file))) : ""; }

// Names from users and servers become paths and URLs, so they must be plain.
bool is_word(std::string_view text) {
  const auto plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !text.empty() && text[0] != '.' && std::ranges::all_of(text, plain);
}

bool is_relative_path(std::string_view text) {
  const size_t slash = text.find('/');
  return is_word(text.substr(0, slash)) &&
         (slash == std::string_view::npos || is_relative_path(text.substr(slash + 1)));
}

bool is_well_formed(std::string_view name) {
  const size_t at = name.find('@');
  const std::string_view id = name.substr(0, at);
  return name.size() < 250 && std::ranges::count(id, '/') == 1 && is_relative_path(id) &&
         (at == std::string_view::npos || is_relative_path(name.substr(at + 1)));
}

std::string replace_slashes(std::string_view text, std::string_view with) {
  std::string out;
  for (const char& c : text) out += c == '/' ? with : std::string_view(&c, 1);
  return out;
}

class Unreachable : public Error {
 public:
  using Error::Error;
};

class Repository {
 public:
  explicit Repository(std::string_view name) : id_(name.substr(0, name.find('@'))) {
    if (!is_well_formed(name)) refuse("'{}' is not a hub name; write owner/model or owner/model@revision", name);
    if (id_.size() < name.size()) revision_ = name.substr(id_.size() + 1);
    folder_ = fs::path(setting("HF_HUB_CACHE", home() / "hub")) / ("models--" + replace_slashes(id_, "--"));
    commit_ = present(folder_ / "snapshots" / revision_) ? revision_ : first_line_of(folder_ / "refs" / revision_);
    if (!is_word(commit_) || !present(snapshot())) commit_.clear();
    while (endpoint_.ends_with('/')) endpoint_.pop_back();
  }

  fs::path snapshot() const { return commit_.empty() ? fs::path() : folder_ / "snapshots" / commit_; }
  bool has(const std::string& file) const { return !commit_.empty() && present(snapshot() / file); }
  bool is_known_to_lack(const std::string& file) const { return !commit_.empty() && present(absence_mark(file)); }

  void mark_absent(const std::string& file) const {
    make_folder(absence_mark(file).parent_path());
    write_file(absence_mark(file), "");
  }

  // False if the repository has no such file.
  bool download(const std::string& file) {
    const std::optional<Remote> remote = look_up(file);
    if (!remote) return false;
    const fs::path blob = folder_ / "blobs" / remote->etag;
    if (!present(blob)) download_blob(file, *remote, blob);

    commit_ = remote->commit;
    const fs::path link = snapshot() / file;
    make_folder(link.parent_path());
    std::error_code status;
    fs::create_symlink(blob.lexically_relative(link.parent_path()), link, status);
    if (!present(link)) rename_durably(blob, link);  // a file system without links
    if (const fs::path ref = folder_ / "refs" / revision_; revision_ != commit_ && first_line_of(ref) != commit_) {
      make_folder(ref.parent_path());
      write_file(ref, commit_);
    }
    return true;
  }

  [[noreturn]] void refuse_missing(std::string_view file) const {
    refuse(
        "{} is not a path here, and {} has no {} under that name at revision {}; check the spelling, and set "
        "HF_TOKEN if the model is private or gated",
        id_, endpoint_, file, revision_);
  }

 private:
  struct Remote {
    std::string commit;
    std::string etag;
    int64_t size = -1;  // if unknown
  };

  fs::path absence_mark(const std::string& file) const { return folder_ / ".no_exist" / commit_ / file; }

  // Once the commit is known every file comes from it, so that a snapshot never mixes revisions.
  std::string url_of(const std::string& file) const {
    return fmt::format("{}/{}/resolve/{}/{}", endpoint_, id_,
                       commit_.empty() ? replace_slashes(revision_, "%2F") : commit_, file);
  }

  [[noreturn]] void give_up(const std::string& file, const Response& response) const {
    throw Unreachable(fmt::format(
        "cannot download {}: {}; check the network, HF_ENDPOINT and the proxy, then run the command again to carry on",
        url_of(file), response.failure.empty() ? fmt::format("HTTP status {}", response.status) : response.failure));
  }

  std::optional<Remote> look_up(const std::string& file) const {
    Response response = http_head(url_of(file), token_);
    // A redirect within the hub is a renamed repository. One to another host is the file, which these headers describe.
    for (int hop = 0; hop < 5 && response.status / 100 == 3 && response.header("location").starts_with('/'); ++hop) {
      const std::string origin = endpoint_.substr(0, endpoint_.find('/', endpoint_.find("//") + 2));
      response = http_head(origin + response.header("location"), token_);
    }
    if (response.status == 401 || response.status == 403) refuse_missing(file);
    if (response.status == 404) return std::nullopt;
    if (!response.failure.empty() || response.status >= 400) give_up(file, response);

    Remote remote{commit_.empty() ? response.header("x-repo-commit") : commit_, response.header("x-linked-etag")};
    if (remote.etag.empty()) remote.etag = response.header("etag");
    if (remote.etag.starts_with("W/")) remote.etag.erase(0, 2);
    std::erase(remote.etag, '"');
    if (!is_word(remote.commit) || !is_word(remote.etag))
      fail("{} came without a usable X-Repo-Commit and ETag; check that HF_ENDPOINT names a hub", url_of(file));
    const std::string size = response.header(response.status == 200 ? "content-length" : "x-linked-size");
    std::from_chars(size.data(), size.data() + size.size(), remote.size);
    return remote;
  }

  void download_blob(const std::string& file, const Remote& remote, const fs::path& blob) const {
    const fs::path locks = folder_.parent_path() / ".locks" / folder_.filename();
    make_folder(locks);
    make_folder(blob.parent_path());
    RandomAccessFile turn(locks / (remote.etag + ".lock"), RandomAccessFile::Mode::update);
    turn.lock(true);
    if (present(blob)) return;  // another process was fetching it

    RandomAccessFile partial(blob.string() + ".incomplete", RandomAccessFile::Mode::update);
    if (partial.size() > remote.size) partial.resize(0);
    ProgressBar bar("downloading " + file, static_cast<double>(std::max<int64_t>(remote.size, 0)),
                    static_cast<double>(partial.size()));
    const BodySink append = [&](int64_t offset, std::string_view bytes) {
      const int64_t end = offset + std::ssize(bytes);
      if (remote.size >= 0 && end > remote.size)
        fail("{} is longer than the {} bytes announced; try again later", url_of(file), remote.size);
      partial.write_at(offset, bytes.data(), std::ssize(bytes));
      bar.update(static_cast<double>(end), format_bytes(end));
    };
    for (int failures = 0; partial.size() != remote.size;) {
      const int64_t before = partial.size();
      Response response = http_get(url_of(file), token_, before, append);
      if (response.status / 100 == 2 && response.failure.empty()) {
        if (remote.size < 0) break;
        response.failure = fmt::format("only {} of {} bytes came", partial.size(), remote.size);
      }
      failures = partial.size() > before ? 0 : failures + 1;
      if (failures == kAttempts) give_up(file, response);
    }
    partial.sync();
    rename_durably(partial.path(), blob);
  }

  std::string id_;
  std::string revision_ = "main";
  std::string commit_;  // empty until known
  fs::path folder_;
  std::string endpoint_ = setting("HF_ENDPOINT", "https://huggingface.co");
  std::string token_ = setting("HF_TOKEN", first_line_of(home() / "token"));
};

}  // namespace

bool is_name(std::string_view name) { return is_well_formed(name) && !present(name); }

fs::path fetch(std::string_view name, const std::vector<std::string>& required,
               const std::vector<std::string>& optional) {
  Repository repository(name);
  const auto check_name = [&](const std::string& file) {
    if (!is_relative_path(file)) refuse("{} names the file '{}', which is not a plain relative path", name, file);
  };
  std::ranges::for_each(required, check_name);
  std::ranges::for_each(optional, check_name);
  const auto refuse_offline = [&](std::string_view what) {
    refuse("the cache has no {} of {}, and HF_HUB_OFFLINE is set; unset it, or give a folder", what, name);
  };

  for (const std::string& file : required) {
    if (repository.has(file)) continue;
    if (offline()) refuse_offline(file);
    if (repository.is_known_to_lack(file) || !repository.download(file)) repository.refuse_missing(file);
  }
  const bool was_usable = !repository.snapshot().empty();
  std::vector<std::string> absent;
  for (const std::string& file : optional) {
    if (offline() || repository.has(file) || repository.is_known_to_lack(file)) continue;
    try {
      if (!repository.download(file)) absent.push_back(file);
    } catch (const Unreachable& error) {
      if (!was_usable) throw;
      warn("using only the cached files of {}: {}", name, error.what());
      break;
    }
  }
  if (repository.snapshot().empty() && offline()) refuse_offline("copy");
  if (repository.snapshot().empty()) repository.refuse_missing(optional.empty() ? "files" : optional[0]);
  for (const std::string& file : absent) repository.mark_absent(file);
  return repository.snapshot();
}

fs::path cached_snapshot(std::string_view name) { return Repository(name).snapshot(); }

}  // namespace lmsmith::hub
