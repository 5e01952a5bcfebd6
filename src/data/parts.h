// Which files are for training, and which for validation or tests.
#pragma once

#include "data/files.h"

namespace lmsmith {

// Sets each file's `part` from its name and from the names of the others.
void name_parts(DataFiles& files, int version);

DataFiles files_of(Part part, DataFiles files);

// The files that may be trained on: neither those of another part, nor any that is among `validation` or a copy of
// one. It tells the user what it leaves out, and refuses to leave out everything.
DataFiles training_files(const DataFiles& files, const DataFiles& validation, const DataOptions& options);

}  // namespace lmsmith
