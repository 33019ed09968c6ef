// Bringing a program from a .taper file of version 1 up to date.
#pragma once

#include "formats/pt2/modes.h"

namespace taper::detail {

// Version 1 holds the graph as a reader understood it that lost some guards, no_grad blocks and the devices
// of autocast blocks. Where the file has the archive too, the graph is read from that again.
void migrate_version_1(const ModeEvidence& evidence, Exported& model);

}  // namespace taper::detail
