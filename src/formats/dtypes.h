// The table of dtype names has moved.
#pragma once

#include "base/dtype_names.h"
