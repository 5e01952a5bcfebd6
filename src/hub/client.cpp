#include "hub/client.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <nlohmann/json.hpp>
#include <thread>

#include "core/fail.h"
#include "core/text.h"
#include "core/units.h"
#include "hub/checksum.h"
#include "hub/settings.h"
#include "io/json.h"
#include "io/log.h"
#include "platform/interruption.h"
#include "platform/process.h"
#include "platform/random_access_file.h"

namespace lmsmith::hub {
namespace {

constexpr int kMostRedirects = 10;
constexpr int kRetries = 5;
constexpr int kRetriesUnanswered = 2;  // a machine with no network should hear so soon
constexpr int kDamagedCopies = 3;
constexpr int kMostPages = 1000;  // of a listing, with a thousand files each
constexpr size_t kLargestPage = size_t{1} << 24;
constexpr int64_t kLongestWait = 300;  // seconds: the window of the hub's rate limits

int64_t number_in(std::string_view text) {
  int64_t number = -1;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() ? number : -1;
}

std::string escaped_revision(const FileAddress& address) {
  std::string revision;
  for (const char& c : address.revision) revision += c == '/' ? "%2F" : std::string_view(&c, 1);
  return revision;
}

std::string url_of(const FileAddress& address) {
  if (!address.url.empty()) return address.url;
  return fmt::format("{}/{}/resolve/{}/{}", endpoint(), address.repository, escaped_revision(address), address.file);
}

// The scheme, the host and the port.
std::string origin_of(std::string_view url) {
  std::string origin = lower_case(url.substr(0, url.find_first_of("/?#", url.find("//") + 2)));
  if (origin.ends_with(origin.starts_with("https:") ? ":443" : ":80")) origin.erase(origin.rfind(':'));
  return origin;
}

std::string joined(const std::string& url, const std::string& location) {
  if (origin_of(location).starts_with("http://") || origin_of(location).starts_with("https://")) return location;
  if (location.starts_with("//")) return url.substr(0, url.find("//")) + location;
  if (location.starts_with('/')) return origin_of(url) + location;
  return url.substr(0, url.rfind('/', url.find('?')) + 1) + location;
}

Response follow_redirects(std::string url, const std::string& token, int64_t from, const BodySink* sink) {
  for (int hop = 0;; ++hop) {
    Response response = http_request(url, origin_of(url) == origin_of(endpoint()) ? token : "", from, sink);
    // A redirect to where a file is stored describes that file itself.
    const bool describes = sink == nullptr && !response.header("x-linked-etag").empty();
    if (response.status / 100 != 3 || describes) return response;
    if (hop == kMostRedirects || response.header("location").empty())
      fail("the redirects from {} lead nowhere; check HF_ENDPOINT and the proxy", url);
    url = joined(url, response.header("location"));
  }
}

bool is_bare_404(const Response& response) { return response.status == 404 && response.header("x-error-code").empty(); }

std::string fault_of(const Response& response) {
  return response.failure.empty() ? fmt::format("HTTP status {}", response.status) : response.failure;
}

// Seconds, or -1 if the server does not say.
int64_t wait_asked_by(const Response& response) {
  const std::string limit = response.header("ratelimit");  // such as "resolvers";r=0;t=55
  if (response.status == 429 && contains(limit, "r=0") && contains(limit, ";t="))
    return number_in(limit.substr(limit.find(";t=") + 3));
  return number_in(response.header("retry-after"));
}

// Waits before the next attempt; false if there is to be none.
bool back_off(const FileAddress& address, const Response& response, int failures) {
  const bool may_pass =
      !response.failure.empty() || response.status == 408 || response.status == 429 || response.status >= 500;
  const int64_t asked = wait_asked_by(response);
  if (!may_pass || failures >= (response.unreachable ? kRetriesUnanswered : kRetries) || asked > kLongestWait)
    return false;
  const int64_t tenths = asked >= 0 ? 10 * asked : int64_t{5} << failures;
  notice("{} of {}: {}; trying again in {:g} s", address.file, address.repository, fault_of(response),
         static_cast<double>(tenths) / 10);
  for (int64_t i = 0; i < tenths; ++i) {
    if (os::StopSignals::request() != os::StopRequest::none) throw os::Stopped(os::StopSignals::request());
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  return true;
}

}  // namespace

bool is_word(std::string_view text) {
  const auto plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !text.empty() && text[0] != '.' && std::ranges::all_of(text, plain);
}

Response Client::send(const FileAddress& address, int64_t from, const BodySink* sink) {
  if (!token_) token_ = access_token();
  Response response = follow_redirects(url_of(address), *token_, from, sink);
  if (response.status != 401 || token_->empty()) return response;
  // A token that has expired need not keep anyone from a public model.
  Response anonymous = follow_redirects(url_of(address), "", from, sink);
  if (anonymous.status == 401 || anonymous.status == 403 || anonymous.header("x-error-code") == "RepoNotFound")
    return response;
  return anonymous;
}

void Client::give_up(const FileAddress& address, const Response& response) const {
  const std::string& name = address.repository;
  const std::string code = response.header("x-error-code");
  const auto deny = [&](const std::string& what) {
    throw Denied(fmt::format("{} is not a path here, and {} answered {}: {}", name, endpoint(), response.status, what));
  };
  if (code == "GatedRepo")
    deny(fmt::format("it is gated; accept its terms at {}/{}, and set HF_TOKEN to a token of that account", endpoint(),
                     name));
  if (response.status == 401 && token_.value_or("").empty())
    deny("it is private or does not exist; check the spelling, or set HF_TOKEN to a token that may read it");
  if (response.status == 401)
    deny(
        "the token is invalid or has expired, or the name is wrong; check the name, and renew HF_TOKEN or log in "
        "again");
  if (response.status == 403)
    deny("access is forbidden; ask its owner for access, or give HF_TOKEN the permission to read it");
  if (code == "RevisionNotFound")
    deny(fmt::format("it has no revision {}; check what follows the @", address.revision));
  if (code == "RepoNotFound") deny("there is no such repository; check the spelling");
  if (response.status == 404) {
    refuse("{} was not found (404), and the answer is not the hub's own; check the name, HF_ENDPOINT and the proxy",
           url_of(address));
  }
  const int64_t wait = wait_asked_by(response);
  const std::string message = fmt::format(
      "cannot download {}: {}; {}, then run the command again to carry on, or set HF_HUB_OFFLINE=1 to use the cache as "
      "it is",
      url_of(address), fault_of(response),
      wait > 0 ? fmt::format("wait {} s, as the server asks", wait) : "check the network, HF_ENDPOINT and the proxy");
  if (response.unreachable) throw Unreachable(message);
  throw Error(message);
}

Response Client::head(const FileAddress& address) {
  Response response = send(address, 0, nullptr);
  for (int failures = 0; back_off(address, response, failures); ++failures) response = send(address, 0, nullptr);
  return response;
}

// Some mirrors have no other way to say that a file is absent. Where the hub's own 404s get through, a bare one is a
// proxy's, and says nothing about the repository.
bool Client::strips_error_codes(FileAddress address) {
  address.file = "no-such-file";
  if (!strips_error_codes_) strips_error_codes_ = is_bare_404(head(address));
  return *strips_error_codes_;
}

RemoteFile Client::look_up(const FileAddress& address) {
  const Response response = head(address);
  RemoteFile remote{.commit = response.header("x-repo-commit"), .etag = response.header("x-linked-etag")};
  if (!is_word(remote.commit)) remote.commit.clear();
  remote.never_will = response.header("x-error-code") == "EntryNotFound";
  if (response.status == 404 && remote.never_will) return remote;
  if (is_bare_404(response) && strips_error_codes(address)) return remote;
  if (!response.failure.empty() || response.status >= 400) give_up(address, response);

  remote.exists = true;
  if (remote.etag.empty()) remote.etag = response.header("etag");
  if (remote.etag.starts_with("W/")) remote.etag.erase(0, 2);
  std::erase(remote.etag, '"');
  if (remote.commit.empty() || !is_word(remote.etag))
    fail("{} came without a usable X-Repo-Commit and ETag; check that HF_ENDPOINT names a hub", url_of(address));
  remote.size = number_in(response.header(response.status == 200 ? "content-length" : "x-linked-size"));
  return remote;
}

std::map<std::string, int64_t> Client::list(FileAddress address) {
  address.url = fmt::format("{}/api/{}/tree/{}{}{}?recursive=true", endpoint(), address.repository,
                            escaped_revision(address), address.file.empty() ? "" : "/", address.file);
  std::map<std::string, int64_t> files;
  std::string body;
  const BodySink append = [&](int64_t offset, std::string_view bytes) {
    body.resize(offset);
    body += bytes;
    if (body.size() > kLargestPage) fail("{} does not end; check that HF_ENDPOINT names a hub", address.url);
  };
  for (int page = 0; page < kMostPages; ++page) {
    body.clear();
    Response response = send(address, 0, &append);
    for (int failures = 0; back_off(address, response, failures); ++failures) response = send(address, 0, &append);
    if (page == 0 && response.header("x-error-code") == "EntryNotFound") return files;
    if (!response.failure.empty() || response.status >= 400) give_up(address, response);
    try {
      for (const Json& entry : parse_json(body, address.url)) {
        if (entry.at("type") == "file") files[entry.at("path")] = entry.value("size", int64_t{0});
      }
    } catch (const Json::exception&) {
      fail("{} is not a list of files; check that HF_ENDPOINT names a hub", address.url);
    }
    const std::string link = response.header("link");  // <URL>; rel="next"
    const size_t end = link.rfind('>', link.find("rel=\"next\""));
    if (!contains(link, "rel=\"next\"") || end == std::string::npos) return files;
    const size_t start = link.rfind('<', end) + 1;
    address.url = joined(address.url, link.substr(start, end - start));
  }
  refuse("{} has over a million files; name a folder in it", address.repository);
}

void Client::download(const FileAddress& address, const RemoteFile& remote, RandomAccessFile& partial) {
  if (partial.size() > remote.size) partial.resize(0);
  ProgressBar bar("downloading " + address.file, static_cast<double>(std::max<int64_t>(remote.size, 0)),
                  static_cast<double>(partial.size()));
  const BodySink append = [&](int64_t offset, std::string_view bytes) {
    const int64_t end = offset + std::ssize(bytes);
    if (remote.size >= 0 && end > remote.size)
      fail("{} is longer than the {} bytes announced; try again later", url_of(address), remote.size);
    partial.write_at(offset, bytes.data(), std::ssize(bytes));
    bar.update(static_cast<double>(end), format_bytes(end));
    interruption_point();
  };
  for (int copy = 0; copy < kDamagedCopies; ++copy) {
    for (int failures = 0; partial.size() != remote.size;) {
      const int64_t before = partial.size();
      Response response = send(address, before, &append);
      if (response.status / 100 == 2 && response.failure.empty()) {
        if (remote.size < 0) break;
        response.failure = fmt::format("only {} of {} bytes came", partial.size(), remote.size);
      }
      if (partial.size() > before) {
        failures = 0;
      } else if (!back_off(address, response, failures++)) {
        give_up(address, response);
      }
    }
    if (matches_etag(partial, remote.etag)) return;
    partial.resize(0);
  }
  fail("{} arrived damaged {} times: it does not match its checksum {}; check HF_ENDPOINT and the proxy",
       url_of(address), kDamagedCopies, remote.etag);
}

}  // namespace lmsmith::hub
