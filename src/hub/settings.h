// The environment variables of the huggingface_hub library, read as it reads them.
#pragma once

#include <string>

#include "platform/file.h"

namespace lmsmith::hub {

fs::path cache_root();
std::string endpoint();  // with no slash at its end
bool offline();
std::string access_token();  // empty if there is none, or if it is not to be sent

// How long a request for a file's headers, or for its bytes, may stay silent.
int64_t patience_seconds(bool for_bytes);

}  // namespace lmsmith::hub
