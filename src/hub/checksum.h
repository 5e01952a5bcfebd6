// The hashes that the hub's ETags are: SHA-256 for a file in Git LFS, and git's own SHA-1 for any other.
#pragma once

#include <string_view>

namespace lmsmith {
class RandomAccessFile;
}

namespace lmsmith::hub {

// An ETag of neither form, as a mirror may make up, matches any file.
bool matches_etag(const RandomAccessFile& file, std::string_view etag);

}  // namespace lmsmith::hub
