#include "lmsmith/lmsmith.h"

#include "io/log.h"
#include "io/redirect.h"
#include "platform/interruption.h"

namespace lmsmith {

const char* version() { return LMSMITH_VERSION; }

void set_quiet(bool quiet) { set_log_threshold(quiet ? Severity::warning : Severity::notice); }

void set_log_writer(std::function<void(std::string_view)> write, bool redraws) {
  redirect_log(std::move(write), redraws);
}

void set_interruption_check(std::function<void()> check) { interruption_check() = std::move(check); }

}  // namespace lmsmith
