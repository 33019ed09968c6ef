// Bringing a program from a .taper file of version 1 up to date.
#pragma once

#include "formats/pt2/modes.h"

namespace taper::detail {

// The graph in a file of version 1 may lack some guards, no_grad blocks, and the devices of autocast blocks.
// So the graph is read again from the .pt2 archive inside the file, if the file has one.
void migrate_version_1(const ModeEvidence& evidence, Exported& model);

}  // namespace taper::detail
