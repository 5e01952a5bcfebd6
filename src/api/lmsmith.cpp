#include "lmsmith/lmsmith.h"

#include "io/log.h"

namespace lmsmith {

const char* version() { return LMSMITH_VERSION; }

void set_quiet(bool quiet) { set_log_threshold(quiet ? Severity::warning : Severity::notice); }

}  // namespace lmsmith
