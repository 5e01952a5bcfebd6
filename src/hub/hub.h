// Files from the Hugging Face hub, kept in the cache that Hugging Face's own libraries use.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "platform/file.h"

namespace lmsmith::hub {

// Whether `name` has the form "owner/model" or "owner/model@revision" and is not a path that exists.
bool is_name(std::string_view name);

// Makes the files present and returns the snapshot folder that holds them. What is cached costs no request, and an
// interrupted download carries on where it stopped. An `optional` file that the repository lacks is left out; a
// missing `required` file or repository is an InputError. Any other failure is an Error, which a caller must not catch
// to go on without the file.
fs::path fetch(std::string_view name, const std::vector<std::string>& required,
               const std::vector<std::string>& optional = {});

constexpr std::string_view kScheme = "hf://";

// The files of hf://datasets/OWNER/NAME[@REVISION][/PATH], made present, in order of name. PATH is a file, a folder or
// a glob; of a folder's files, only the `wanted` are fetched.
std::vector<fs::path> fetch_dataset(std::string_view url, const std::function<bool(const fs::path&)>& wanted);

// The snapshot folder if the cache has one that no fetch left unfinished, else an empty path. Never uses the network.
fs::path cached_snapshot(std::string_view name);

}  // namespace lmsmith::hub
