#include "dist/rendezvous.h"

#include <fmt/format.h>

#include <fstream>
#include <sstream>
#include <thread>

#include "core/fail.h"
#include "core/stopwatch.h"

namespace lmsmith::dist {
namespace {

constexpr std::string_view kGreeting = "lmsmith-1";
constexpr std::string_view kWelcome = "welcome";
constexpr std::string_view kAllHere = "all here";
constexpr double kPollSeconds = 0.02;
constexpr double kConnectSeconds = 2;
constexpr double kGreetingSeconds = 10;  // after which a caller that has said nothing is dropped
constexpr double kRemovalSeconds = 2;

void pause_to_poll() { std::this_thread::sleep_for(std::chrono::duration<double>(kPollSeconds)); }

// Where rank 0 listens, and the key that, with the launcher's name for the job, keeps out the ranks of other jobs.
struct Invitation {
  os::Address address;
  std::string key;

  std::string text() const { return address.text() + " " + key; }
  static std::optional<Invitation> parse(const std::string& text) {
    const size_t space = text.find(' ');
    const std::optional<os::Address> address = os::Address::parse(text.substr(0, space));
    if (!address || space == std::string::npos) return {};
    return Invitation{*address, text.substr(space + 1)};
  }
};

// Rank 0's side. It waits on no one caller, so that a stray one can neither join nor delay the others.
class Host {
 public:
  Host(const os::Address& address, std::string key, const Place& place)
      : listener_(
            listen_on({place.several_machines ? os::address_for_others(address.host) : address.host, address.port})),
        invitation_{{address.host, listener_.port()}, std::move(key)},
        place_(place),
        data_(place.count - 1),
        watch_(place.count - 1) {}

  // On any port, and on the loopback address unless ranks have to come from other machines.
  explicit Host(const Place& place)
      : Host({place.several_machines ? os::outward_address() : os::kLoopback}, unique_name(), place) {}

  const Invitation& invitation() const { return invitation_; }

  Connections receive_all(double timeout) {
    for (const Stopwatch watch; !missing().empty();) {
      if (watch.seconds() > timeout) give_up(timeout);
      std::vector sockets{&std::as_const(listener_)};
      for (const Caller& caller : callers_) sockets.push_back(&caller.line.socket());
      os::Socket::wait_for_any(sockets, kPollSeconds);
      if (os::Socket socket = listener_.accept()) callers_.push_back({Line(std::move(socket))});
      for (Caller& caller : callers_) {
        if (const std::optional<std::string> greeting = caller.line.next())
          answer(std::exchange(caller.line, {}), *greeting);
      }
      std::erase_if(callers_, [](const Caller& c) { return !c.line.open() || c.waited.seconds() > kGreetingSeconds; });
    }
    for (const Line& line : watch_) line.send(kAllHere);
    return {std::move(data_), std::move(watch_)};
  }

 private:
  struct Caller {
    Line line;
    Stopwatch waited;
  };

  static os::Socket listen_on(const os::Address& address) try {
    return os::Socket::listen(address);
  } catch (const Error& error) {
    fail("{}; give --rendezvous an address of rank 0's machine with a free port, or a shared folder", error.what());
  }

  void answer(Line line, const std::string& greeting) {
    std::istringstream words(greeting);
    std::string protocol;
    std::string key;
    int rank = 0;
    int count = 0;
    bool for_watchdog = false;
    if (!(words >> protocol >> rank >> count >> for_watchdog) || protocol != kGreeting) return;
    std::getline(words.ignore(), key);
    if (key != invitation_.key + place_.job) return line.send("the rank 0 there belongs to another job");
    if (count != place_.count || rank < 1 || rank >= count) {
      turned_away_ =
          fmt::format("rank {} was started as one of {} ranks, and rank 0 as one of {}", rank, count, place_.count);
      return line.send(turned_away_);
    }
    line.send(kWelcome);
    // A rank that calls again has given up its earlier connections.
    if (!for_watchdog) data_[rank - 1] = line.release();
    watch_[rank - 1] = std::move(line);
  }

  std::vector<int> missing() const {
    std::vector<int> ranks;
    for (int rank = 1; rank < place_.count; ++rank) {
      if (!data_[rank - 1] || !watch_[rank - 1].open()) ranks.push_back(rank);
    }
    return ranks;
  }

  [[noreturn]] void give_up(double timeout) const {
    constexpr size_t kMostNamed = 8;
    std::vector<int> ranks = missing();
    const size_t count = ranks.size();
    ranks.resize(std::min(count, kMostNamed));
    const std::string why = fmt::format(
        "rank {}{} did not reach {} within {:g} s, before step 1; {}", fmt::join(ranks, ", rank "),
        count > kMostNamed ? " and others" : "", invitation_.address.text(), timeout,
        turned_away_.empty() ? "see that all were started and can reach it (--rendezvous), or raise --timeout"
                             : turned_away_);
    for (const Line& line : watch_) line.send(why);
    throw Error(why);
  }

  os::Socket listener_;
  Invitation invitation_;
  const Place& place_;
  std::vector<Caller> callers_;
  std::vector<os::Socket> data_;
  std::vector<Line> watch_;
  std::string turned_away_;
};

// Another rank's side. `read` gives the newest invitation, which may be none yet or an earlier job's.
class Guest {
 public:
  Guest(std::function<std::string()> read, const Place& place, double timeout)
      : read_(std::move(read)), place_(place), timeout_(timeout) {}

  Connections call(const std::string& where) {
    for (; watch_.seconds() < timeout_; pause_to_poll()) {
      const std::string text = read_();
      Line data = enter(text, false);
      Line watch = data.open() ? enter(text, true) : Line();
      if (!watch.open()) continue;

      // Rank 0 began to wait before it answered, so its time is up first.
      const Stopwatch admitted;
      const std::optional<std::string> word = reply(watch, [&] { return admitted.seconds() < timeout_ + 2; });
      if (word != kAllHere) throw Error(word.value_or("rank 0 was lost while the ranks were meeting, before step 1"));
      Connections connections;
      connections.data.push_back(data.release());
      connections.watch.push_back(std::move(watch));
      return connections;
    }
    fail("rank {} did not find rank 0 {} within {:g} s, before step 1; {}", place_.rank, where, timeout_, advice_);
  }

 private:
  static std::optional<std::string> reply(Line& line, const std::function<bool()>& patient) {
    for (;; os::Socket::wait_for_any(std::array{&line.socket()}, kPollSeconds)) {
      std::optional<std::string> message = line.next();
      if (message || !line.open() || !patient()) return message;
    }
  }

  // An invitation that has merely gone still holds: rank 0 takes it down while its last welcome is on the way.
  bool replaced(const std::string& text) const {
    const std::string newest = read_();
    return !newest.empty() && newest != text;
  }

  // Closed unless rank 0 has welcomed it.
  Line enter(const std::string& text, bool for_watchdog) {
    const std::optional<Invitation> invitation = Invitation::parse(text);
    if (!invitation) return {};
    Line line(os::Socket::connect(invitation->address, kConnectSeconds));
    const std::string greeting = fmt::format("{} {} {} {:d} {}", kGreeting, place_.rank, place_.count, for_watchdog,
                                             invitation->key + place_.job);
    line.send(greeting);
    const auto answer = reply(line, [&] { return watch_.seconds() < timeout_ && !replaced(text); });
    if (answer == kWelcome) return line;
    if (answer && answer != greeting) advice_ = *answer;  // a call to a port that no one holds can reach itself
    return {};
  }

  std::function<std::string()> read_;
  const Place& place_;
  double timeout_;
  Stopwatch watch_;
  std::string advice_ = "see that it was started and can be reached (--rendezvous), or raise --timeout";
};

// The file that holds an invitation. It goes again, with any folders that were made for it.
class Posting {
 public:
  Posting(const fs::path& file, const Invitation& invitation) : made_{fs::absolute(file)} {
    while (!fs::exists(made_.back().parent_path())) made_.push_back(made_.back().parent_path());
    make_folder(made_.front().parent_path());
    write_file(file, invitation.text());
  }
  Posting(const Posting&) = delete;
  Posting& operator=(const Posting&) = delete;
  ~Posting() {
    // On Windows and NFS, a rank that is just reading the file keeps it, or its folder, from going.
    const Stopwatch watch;
    for (const fs::path& path : made_) {
      std::error_code in_use;
      while (!fs::remove(path, in_use) && in_use && watch.seconds() < kRemovalSeconds) pause_to_poll();
    }
  }

 private:
  std::vector<fs::path> made_;
};

}  // namespace

Connections meet_at(const os::Address& address, const Place& place, double timeout) {
  if (place.rank == 0) return Host(address, "", place).receive_all(timeout);
  return Guest([&] { return Invitation{address, ""}.text(); }, place, timeout).call("at " + address.text());
}

Connections meet_in(const fs::path& folder, const Place& place, double timeout) {
  const fs::path file = folder / kRendezvousName;
  if (place.rank == 0) {
    Host host(place);
    const Posting posting(file, host.invitation());
    return host.receive_all(timeout);
  }
  const auto read = [&] {
    std::error_code absent;
    const fs::directory_iterator listing(folder, absent);  // or NFS goes on believing that there is no such file
    std::array<char, 512> line{};
    std::ifstream(file).getline(line.data(), line.size());
    return std::string(line.data());
  };
  return Guest(read, place, timeout).call("through " + folder.string());
}

Connections meet_through(const std::function<std::string(std::string)>& broadcast, const Place& place, double timeout) {
  if (place.rank == 0) {
    Host host(place);
    broadcast(host.invitation().text());
    return host.receive_all(timeout);
  }
  const std::string text = broadcast({});
  return Guest([&]() -> const std::string& { return text; }, place, timeout)
      .call("at " + text.substr(0, text.find(' ')));
}

}  // namespace lmsmith::dist
